// What both halves of the page use. Text from a run only ever enters the page as text.

export const byId = id => document.getElementById(id);
export const sleep = milliseconds => new Promise(wake => setTimeout(wake, milliseconds));
export const number = (value, digits = 4) => (value === null ? "-" : String(Number(value.toPrecision(digits))));
export const news = new EventTarget();  // It has a "now" event for each look at the plant.

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Rebuilds an element only if `data` has changed, so that no click or selection falls between two versions.
export function fill(element, data, build) {
  const text = JSON.stringify(data);
  if (element.shownData !== text) element.replaceChildren(...data.map(build));
  element.shownData = text;
}

export async function request(path, milliseconds = 30000, options = {}) {
  const response = await fetch(path, { cache: "no-store", signal: AbortSignal.timeout(milliseconds), ...options });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

// Keeps one image for each name, so that a new frame replaces the last without a flicker.
export function pictures(element, names) {
  fill(element, names, name => make("figure", {}, make("img", { alt: name }), make("figcaption", {}, name)));
  return [...element.querySelectorAll("img")];
}
