// Elements and wording. Strings only ever become text nodes, so no name can become markup.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const find = (selector) => document.querySelector(selector);
const note = (...children) => element("span", "note", ...children);
const paragraph = (...children) => element("p", "", ...children);
const code = (text) => element("code", "", text);
// A long name then wraps after a dot, and not inside a word.
const wrappable = (name) => name.split(/(?<=[.:])/).flatMap((part) => [part, element("wbr", "")]);
const nameCode = (name) => element("code", "", ...wrappable(name));
const digits = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${digits(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) =>
  share > 0 && share < 0.001 ? "under 0.1%" : `${Number((100 * share).toFixed(1))}%`;

// Such as "1.9 billion", or "524,000".
const rounded = (number) =>
  number.toLocaleString("en-US", {
    notation: number < 1e6 ? "standard" : "compact",
    compactDisplay: "long",
    maximumSignificantDigits: 3,
  });

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

// With a `step`, it has the digits to tell apart values that far from each other.
function size(bytes, step) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  const value = bytes / 1024 ** power;
  const places = step ? Math.max(2, Math.ceil(Math.log10(1024 ** power / step))) : value < 10 ? 2 : 1;
  return `${Number(value.toFixed(places))} ${UNITS[power]}`;
}

function lifetime({ start, end }) {
  if (start === end) return "never used";
  return end - start === 1 ? `command ${start}` : `commands ${start} to ${end - 1}`;
}

const swatch = (kind) => element("i", kind);
const placeOf = ({ layer, source }) => [layer, source].filter(Boolean).join(", ");

function commandText(at) {
  const command = plan.commands[at];
  return element("span", "", code(command.text), " ", note(`(command ${at}, ${placeOf(command)})`));
}

function button(label, onclick) {
  return Object.assign(element("button", "", label), { onclick });
}

// Hides a button that has done its work. A hidden one would lose the keyboard's place, so `heir` takes that.
function retire(used, heir) {
  if (document.activeElement === used) Object.assign(heir, { tabIndex: -1 }).focus({ preventScroll: true });
  used.hidden = true;
}
