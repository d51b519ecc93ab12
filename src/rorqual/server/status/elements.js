"use strict";
// What the chat and the figures share. Strings only ever become text nodes.

const byId = (id) => document.getElementById(id);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Text that stays the same is left alone, so that it can be selected.
function show(target, content) {
  if (target.textContent !== (content.textContent ?? content)) target.replaceChildren(content);
}

function tile(id, figure, note) {
  show(byId(id).querySelector("b"), figure);
  show(byId(id).querySelector("p"), note);
}

function table(id, heads, rows, otherwise) {
  const line = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell ?? "–")));
  const lines = [line("th", heads), ...rows.map((cells) => line("td", cells))];
  show(byId(id), rows.length ? element("table", ...lines) : element("p", otherwise));
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const count = (number) => (number < 1e5 ? number.toLocaleString("en") : compact.format(number));
const percent = (part, whole = 1) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
const clock = (at) => new Date(at * 1000).toLocaleTimeString([], { hour12: false });

function scaled(value, units) {
  const [size, unit] = units.findLast(([size]) => value >= size) ?? units[0];
  return `${digits(value / size)} ${unit}`;
}

const SECONDS = [[0.001, "ms"], [1, "s"], [60, "min"], [3600, "h"], [86400, "d"]];
const BYTES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"].map((unit, power) => [1024 ** power, unit]);
const duration = (seconds) => (seconds == null ? "–" : scaled(seconds, SECONDS));
const bytes = (size) => scaled(size, BYTES);

// Paths are relative, since a proxy may serve all this under a prefix.
async function call(path, options) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { headers, redirect: "error", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}
