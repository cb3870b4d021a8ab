// Adds table sorting, table search, figure downloads and a narrow layout of figures.
// Pages are readable without it.
const MAX_SHORT_TABLE_ROWS = 12;
const MAX_HALF_WIDTH_PIXELS = 215; // narrower panels fit two to a row on a phone
const MIN_LEGIBLE_SCALE = 0.8; // 8 pt text is then 8.5 px high
const narrowScreen = matchMedia("screen and (max-width: 640px)");

function createElement(name, properties, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
}

function compareCells(first, second, sign) {
  if (!first.classList.contains("number")) {
    return sign * first.textContent.localeCompare(second.textContent, "en", { numeric: true });
  }
  const [a, b] = [first, second].map((cell) => Number(cell.textContent.replaceAll(/[,<]/g, "")));
  // Missing values come last in both directions.
  return Number.isNaN(a) - Number.isNaN(b) || sign * (a - b) || 0;
}

function sortTable(table, heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const headerCell of heading.parentElement.cells) headerCell.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const column = heading.cellIndex;
  const rows = [...table.tBodies[0].rows];
  table.tBodies[0].append(...rows.sort((a, b) => compareCells(a.cells[column], b.cells[column], sign)));
}

function addSortButtons(table) {
  for (const heading of table.tHead.rows[0].cells) {
    const button = createElement("button", { type: "button", title: "Sort by this column" }, ...heading.childNodes);
    heading.append(button);
    heading.onclick = () => sortTable(table, heading);
  }
}

function addSearchBox(table) {
  const label = "Search this table";
  const search = createElement("input", { type: "search", placeholder: label, ariaLabel: label });
  search.oninput = () => {
    const query = search.value.toLowerCase();
    for (const row of table.tBodies[0].rows) row.hidden = !row.textContent.toLowerCase().includes(query);
  };
  table.parentElement.classList.add("long");
  table.parentElement.before(search);
}

// `crop` is the left, top, width and height of the panel, as fractions of `image`.
function createPanel(image, crop) {
  const [left, top, width, height] = crop.map((fraction, index) => fraction * (index % 2 ? image.naturalHeight : image.naturalWidth));
  const panel = createElement("div", { className: width > MAX_HALF_WIDTH_PIXELS ? "panel" : "panel half" });
  panel.innerHTML = `<svg viewBox="${left} ${top} ${width} ${height}" role="img"><image width="${image.naturalWidth}" height="${image.naturalHeight}"/></svg>`;
  panel.querySelector("image").setAttribute("href", image.src);
  panel.firstChild.ariaLabel = image.alt;
  const minWidth = MIN_LEGIBLE_SCALE * width;
  if (minWidth <= 1.1 * document.querySelector("main").clientWidth) return [panel];
  panel.firstChild.style.minWidth = `${minWidth}px`;
  return [createElement("small", {}, "Scroll sideways for the whole figure →"), panel];
}

function createLegend({ title, entries }) {
  const items = entries.map(([label, color]) => {
    const swatch = createElement("span", { className: "swatch" });
    swatch.style.background = color;
    return createElement("span", {}, swatch, label);
  });
  return createElement("div", { className: "legend" }, createElement("b", {}, title), ...items);
}

// Shows the panels of each figure below one another, as described by `Plot._describe_stack`.
function stackPanels() {
  if (!narrowScreen.matches) return;
  for (const image of document.querySelectorAll("figure > img:not(.stacked)")) {
    const items = image.dataset.stack ? JSON.parse(image.dataset.stack) : [{ crop: [0, 0, 1, 1] }];
    const elements = items.flatMap((item) => (item.crop ? createPanel(image, item.crop) : createLegend(item)));
    image.classList.add("stacked");
    image.after(createElement("div", { className: "stack" }, ...elements));
  }
}

for (const table of document.querySelectorAll(".table > table")) {
  const rowCount = table.tBodies[0].rows.length;
  if (rowCount > 2) addSortButtons(table);
  if (rowCount > MAX_SHORT_TABLE_ROWS) addSearchBox(table);
}

document.querySelectorAll("figure:has(img):has(figcaption)").forEach((figure, index) => {
  const link = { href: figure.querySelector("img").src, download: `figure-${index + 1}.svg`, className: "save" };
  figure.querySelector("figcaption").append(" ", createElement("a", link, "Save as SVG"));
});

for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.onclick = () => document.getElementById(link.hash.slice(1))?.closest("details")?.setAttribute("open", "");
}

addEventListener("load", stackPanels);
narrowScreen.onchange = stackPanels;
