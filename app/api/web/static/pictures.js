// Turns a file into the data URL of an `image_url` part, and draws one.

import { element } from "./dom.js";

// Each turn sends every earlier picture again, and a camera's would soon pass the server's body limit.
const MAX_BYTES = 2 ** 20;
const MAX_SIDE = 1536;

async function shrink(bitmap) {
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = new OffscreenCanvas(width, height);
  const pen = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  pen.drawImage(bitmap, 0, 0, width, height);
  // Any one backdrop would hide what has its colour, so the server chooses it.
  const isOpaque = pen.getImageData(0, 0, width, height).data.every((value, index) => index % 4 < 3 || value === 255);
  return canvas.convertToBlob({ type: isOpaque ? "image/jpeg" : "image/webp", quality: 0.9 });
}

export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read.`);
  });
  const blob = file.size > MAX_BYTES ? await shrink(bitmap) : file;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

export function drawPicture({ url }) {
  if (!url) return element("span", "picture lost", "Picture not kept over the reload");
  return Object.assign(element("img", "picture"), { src: url, alt: "Attached picture" });
}
