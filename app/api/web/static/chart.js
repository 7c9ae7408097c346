// A latency over the last minutes, against its target.

import { element } from "./dom.js";

export const SPAN_S = 300;
const WIDTH = 300, HEIGHT = 60, GAP_S = 5;

export const duration = (seconds) => (seconds >= 1 ? `${+seconds.toPrecision(3)} s` : `${+(seconds * 1000).toPrecision(3)} ms`);

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// `points` are {time, p50, p90}, oldest first. `latest` is missing when no request has ended lately.
export function drawLatency(title, points, latest, target, now) {
  const top = 1.15 * Math.max(target, ...points.map((each) => each.p90));
  const span = Math.min(SPAN_S, Math.max(30, now - (points[0]?.time ?? now)));
  const y = (seconds) => (HEIGHT * (1 - seconds / top)).toFixed(1);
  const trace = (name) =>
    points.map((each, index) => {
      const at = `${(WIDTH * (1 - (now - each.time) / span)).toFixed(1)} ${y(each[name])}`;
      return index && each.time - points[index - 1].time < GAP_S ? `L${at}` : `M${at}h0`;
    });
  const plot = shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    shape("path", { class: "target", d: `M0 ${y(target)}H${WIDTH}` }),
    ...["p50", "p90"].map((name) => shape("path", { class: name, d: trace(name).join("") })),
  );
  const isOver = latest?.p90 > target;
  const figures = latest
    ? [element("span", "p50", `p50 ${duration(latest.p50)}`), element("span", "p90", `p90 ${duration(latest.p90)}`)]
    : [element("span", "", "no requests in the last minute")];
  const goal = element("span", "target", `${isOver ? "over its " : ""}target ${duration(target)}`);
  return element("figure", isOver ? "over" : "", element("figcaption", "", element("b", "", title), ...figures, goal), plot);
}
