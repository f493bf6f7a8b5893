// DOM and formatting helpers. User-supplied strings are only inserted as text, never as HTML.

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const formatNumber = (value) => value.toLocaleString("en");

export function createTableLink({ href, name }) {
  return href ? createElement("a", { href }, name) : createElement("code", {}, name);
}
