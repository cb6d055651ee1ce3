"use strict";

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function choice(title, name, options) {
  const menu = element("select", { name }, ...options.map(([value, text]) => element("option", { value }, text)));
  return element("label", {}, title, menu);
}
