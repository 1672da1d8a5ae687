// DOM construction, array decoding and number formatting. Text is never parsed as HTML.

const getElement = (id) => document.getElementById(id);

/** Create an element. String children become text nodes, and falsy children are skipped. */
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function setChildren(parent, ...children) {
  parent.replaceChildren(...children.flat().filter(Boolean));
}

/** Replace the options of a <select> with `options`, a list of [value, text] pairs. */
function setOptions(select, options) {
  setChildren(select, options.map(([value, text]) => createElement("option", { value }, text)));
}

function unpackArray(base64, ArrayType = Uint8Array) {
  if (Uint8Array.fromBase64) return new ArrayType(Uint8Array.fromBase64(base64).buffer);
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new ArrayType(bytes.buffer);
}

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const sum = (values) => values.reduce((total, value) => total + value, 0);

const formatInteger = (value) => value.toLocaleString("en");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (fraction) => `${(100 * fraction).toFixed(fraction < 0.1 ? 1 : 0)}%`;
const formatValue = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });

/** Probabilities below 0.1 get a third decimal, because those of rare findings are close to zero. */
const formatProbability = (value) => value.toFixed(value >= 0 && value < 0.0995 ? 3 : 2);

/** Resize a canvas to its layout size in device pixels, and return a context scaled to CSS pixels. */
function prepareContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  return context;
}

const getThemeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function downloadFile(filename, content, mimeType) {
  const href = URL.createObjectURL(new Blob([content], { type: mimeType }));
  createElement("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
