// Keeps the controls and the conversation over a reload. They last as long as the tab; the key is never kept.

const controls = () => document.querySelectorAll("textarea, .field > input, .check > input");
const property = (control) => (control.type === "checkbox" ? "checked" : "value");
const nameOf = (control) => control.id || control.name;

// False if the browser has no room for it, or allows no storage.
function write(name, value) {
  try {
    sessionStorage.removeItem(`stopline ${name}`);
    sessionStorage.setItem(`stopline ${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function read(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`stopline ${name}`)) ?? {};
  } catch {
    return {};
  }
}

export function save(state) {
  write("controls", Object.fromEntries([...controls()].map((each) => [nameOf(each), each[property(each)]])));
  return write("state", state);
}

// Sets the controls, and returns the state.
export function restore() {
  const saved = read("controls");
  for (const each of controls()) if (nameOf(each) in saved) each[property(each)] = saved[nameOf(each)];
  return read("state");
}
