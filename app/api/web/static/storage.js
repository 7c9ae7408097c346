// Keeps a value over a reload, for as long as the tab lasts. Each tab has its own.

const NAME = `stopline ${location.pathname}`;
// Pictures and token lists can outgrow the browser's quota, so they get only the room that the text leaves.
const BULKY = ["url", "details"];

let storedBulk = null;

// False if the browser has no room for it, or allows no storage.
function write(name, text) {
  try {
    sessionStorage.setItem(name, text);
    return true;
  } catch {
    return false;
  }
}

function read(name, reviver) {
  try {
    return JSON.parse(sessionStorage.getItem(name), reviver);
  } catch {
    return null;
  }
}

function removeBulk() {
  try {
    for (const name of Object.keys(sessionStorage)) if (name.startsWith(`${NAME} `)) sessionStorage.removeItem(name);
  } catch {
    // No storage is allowed, which the next write reports.
  }
}

// Returns whether the text was kept.
export function save(value) {
  const bulk = [];
  const text = JSON.stringify(value, (key, item) => (BULKY.includes(key) && item ? bulk.push({ key, item }) : item));
  const isSameBulk = storedBulk?.length === bulk.length && bulk.every(({ item }, i) => item === storedBulk[i].item);
  if (isSameBulk && write(NAME, text)) return true;

  removeBulk();
  storedBulk = null;
  if (!write(NAME, text)) return false;
  storedBulk = bulk;
  for (const key of BULKY) {
    for (let number = bulk.length; number > 0; number--) {
      if (bulk[number - 1].key === key) write(`${NAME} ${number}`, JSON.stringify(bulk[number - 1].item));
    }
  }
  return true;
}

// What found no room comes back as null.
export const restore = () => read(NAME, (key, item) => (BULKY.includes(key) && item ? read(`${NAME} ${item}`) : item));
