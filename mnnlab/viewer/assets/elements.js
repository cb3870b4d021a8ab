// Build elements and format values. Users' text is always inserted as text, never as markup.

const PLOTLY_FONT = { family: "system-ui, sans-serif", size: 13, color: "#1d2530" };
const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;

function getElement(id) {
  return document.getElementById(id);
}

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createTable(headings, rows) {
  const headingCells = headings.map((heading) => createElement("th", { scope: "col" }, heading));
  const bodyRows = rows.map((fields) => createElement("tr", {}, ...fields.map((field) => createElement("td", {}, field))));
  const head = createElement("thead", {}, createElement("tr", {}, ...headingCells));
  const table = createElement("table", {}, head, createElement("tbody", {}, ...bodyRows));
  return createElement("div", { className: "scrollable", tabIndex: 0 }, table);
}

/** Fill the select element `id` from pairs of label and value. */
function setOptions(id, options) {
  getElement(id).replaceChildren(...options.map(([label, value]) => new Option(label, value)));
}

/** Escape the subset of HTML that plotly interprets in labels. */
function escapeMarkup(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function formatCount(count) {
  return count.toLocaleString("en");
}

function formatFixed(value, decimals) {
  return Number.isNaN(value) ? "–" : value.toFixed(decimals);
}

function formatNumber(value) {
  if (Number.isNaN(value)) return "–";
  return Number.isInteger(value) ? formatCount(value) : String(Number(value.toPrecision(4)));
}

function formatPValue(negativeLog) {
  if (Number.isNaN(negativeLog)) return "–";
  if (negativeLog >= 300) return "<1e-300";
  return negativeLog > 3 ? (10 ** -negativeLog).toExponential(1) : (10 ** -negativeLog).toPrecision(2);
}

/** Quote a CSV field, with the apostrophe that stops a spreadsheet from running it as a formula. */
function formatCsvField(text) {
  const escaped = text.replace(/^'*[=+\-@\t\r]/, "'$&");
  return /[",;\t\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

function downloadText(fileName, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  createElement("a", { href, download: fileName }).click();
}

function showTooltip(text, clientX, clientY) {
  const tooltip = getElement("tooltip");
  tooltip.hidden = !text;
  tooltip.textContent = text;
  tooltip.style.left = "0";
  tooltip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${Math.max(0, Math.min(clientY + 14, innerHeight - tooltip.offsetHeight - 4))}px`;
}

function hideTooltip() {
  getElement("tooltip").hidden = true;
}

/** Convert "#rrggbb" to an opaque pixel of a little-endian `ImageData` buffer. */
function toPixel(color) {
  const rgb = parseInt(color.slice(1), 16);
  return (0xff000000 | ((rgb & 0xff) << 16) | (rgb & 0xff00) | (rgb >> 16)) >>> 0;
}
