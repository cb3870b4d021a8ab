// The UMAP panels, with their legend and the selection of cells.

const UMAP_VIEW = { x: [-0.04, 1.04], y: [-0.04, 1.04] };
const MAX_SPLIT_PANELS = 24;
const BACKGROUND_PIXEL = toPixel("#ececec");
const MISSING_COLOR = "#c4c4c4";
const COLOR_SCALE = ["#c9d6e2", "#6baed6", "#2a6fbb", "#3b1f8f", "#16002e"];
const COLOR_SCALE_PIXELS = interpolatePixels(COLOR_SCALE, 64);
const CLIPPED_FRACTION = 0.01; // so that an outlier does not compress the color scale

class CellView {
  static async create(payload) {
    const { cells } = payload;
    const names = await unpackStrings(cells.names);
    const umaps = await Promise.all(cells.umaps.map(async ({ title, x, y }) => ({ title, ...(await unpackBlock({ x, y })) })));
    const columns = await Promise.all(cells.columns.map(async (column) => ({ ...column, values: await unpackNumbers(column.values) })));
    const view = new CellView(payload, names, umaps, columns);
    await view.createPanels();
    return view;
  }

  constructor(payload, names, umaps, columns) {
    Object.assign(this, { payload, names, umaps, columns });
    this.panels = [];
    this.selection = new Set();
    /** The isolated category codes of each column. A cell is shown if it is in all these sets. */
    this.isolatedCodes = new Map();
    for (const column of columns.filter((item) => item.categories)) {
      column.colors = assignColors(column.categories, payload.palette);
    }
    this.fillControls();
    this.connectControls();
    this.renderLegend();
  }

  fillControls() {
    const columnOptions = this.columns.map((column, index) => [column.title, index]);
    const filterOptions = (maxCount) => columnOptions.filter(([, index]) => this.columns[index].categories?.length <= maxCount);
    const umapOptions = this.umaps.map((umap, index) => [umap.title, index]);
    setOptions("color", columnOptions);
    setOptions("legend-column", filterOptions(Infinity));
    setOptions("split", [["nothing", ""], ...filterOptions(MAX_SPLIT_PANELS)]);
    setOptions("umap", umapOptions);
    setOptions("second-umap", [["nothing", ""], ...umapOptions]);
    const hasSeveralUmaps = this.umaps.length > 1;
    const hasBaseline = hasSeveralUmaps && this.umaps[0].title === "uncorrected";
    getElement("umap").value = hasBaseline ? 1 : 0;
    getElement("second-umap").value = hasBaseline && innerWidth > 600 ? 0 : "";
    getElement("second-umap").parentElement.hidden = !hasSeveralUmaps;
    getElement("legend-controls").hidden = !getElement("legend-column").length;
    // Otherwise a finger on a panel that fills the screen could not scroll past it.
    if (matchMedia("(pointer: coarse)").matches) getElement("drag-mode").value = "";
  }

  connectControls() {
    const listen = (id, type, handler) => getElement(id).addEventListener(type, handler);
    for (const id of ["umap", "second-umap", "split"]) listen(id, "change", () => this.createPanels());
    listen("color", "change", () => {
      if (this.getColumn("color").categories) getElement("legend-column").value = getElement("color").value;
      this.renderLegend();
      this.paint();
    });
    listen("legend-column", "change", () => this.renderLegend());
    listen("show-all", "click", () => {
      this.isolatedCodes.clear();
      this.renderLegend();
      this.paint();
    });
    listen("drag-mode", "change", ({ target }) => this.panels.forEach(({ plot }) => plot.setDragMode(target.value)));
    listen("zoom-in", "click", () => this.listLeadingPlots().forEach((plot) => plot.moveView(ZOOM_FACTOR)));
    listen("zoom-out", "click", () => this.listLeadingPlots().forEach((plot) => plot.moveView(1 / ZOOM_FACTOR)));
    listen("reset-view", "click", () => this.listLeadingPlots().forEach((plot) => plot.setView(UMAP_VIEW)));
    listen("select-visible", "click", () => {
      const { umap } = this.panels.at(-1);
      this.selectCells(this.panels.filter((panel) => panel.umap === umap).flatMap(({ plot }) => plot.findVisiblePoints()));
    });
    listen("clear-selection", "click", () => this.selectCells([]));
    listen("save-selection", "click", () => this.saveSelection());
  }

  getColumn(selectId) {
    return this.columns[getElement(selectId).value];
  }

  /** List one plot for each UMAP. The other panels of that UMAP follow its view. */
  listLeadingPlots() {
    return [...new Map(this.panels.map(({ umap, plot }) => [umap, plot])).values()];
  }

  async createPanels() {
    const umap = this.umaps[getElement("umap").value];
    const secondUmap = this.umaps[getElement("second-umap").value];
    const splitColumn = this.getColumn("split");
    getElement("second-umap").disabled = Boolean(splitColumn);
    this.panels.forEach(({ plot }) => plot.destroy());
    const panels = splitColumn
      ? splitColumn.categories.map((title, code) => ({ title, umap, isMember: (index) => splitColumn.values[index] === code }))
      : [secondUmap, umap].filter(Boolean).map((item) => ({ title: item.title, umap: item, isMember: () => true }));
    const figures = panels.map(({ title }) => createElement("figure", {}, createElement("figcaption", { title }, title)));
    getElement("panels").replaceChildren(...figures);
    panels.forEach((panel, index) => {
      panel.plot = new ScatterPlot(figures[index], {
        label: `UMAP of ${panel.title}`,
        describePoint: (cellIndex) => this.describeCell(cellIndex),
        onLasso: (indices) => this.selectCells(indices),
        onViewChange: (view) => this.shareView(panel, view),
      });
    });
    this.panels = panels;
    await Promise.all(panels.map(({ plot }) => plot.initialize(UMAP_VIEW, getElement("drag-mode").value)));
    this.paint();
  }

  shareView(source, view) {
    for (const { umap, plot } of this.panels) {
      if (umap === source.umap && JSON.stringify(plot.view) !== JSON.stringify(view)) plot.setView(view);
    }
  }

  /** Offer a gene under "Colour by", and choose it if `isColored`. `values` may cover only the first cells. */
  setGene(title, values, unit, isColored) {
    if (!this.geneColumn) {
      this.geneColumn = { isGene: true };
      getElement("color").add(new Option("", this.columns.push(this.geneColumn) - 1));
    }
    Object.assign(this.geneColumn, { title, values, unit });
    const option = getElement("color").lastElementChild;
    option.textContent = title;
    if (!isColored) return;
    option.selected = true;
    this.renderLegend();
    this.paint();
  }

  renderLegend() {
    const column = this.getColumn("legend-column");
    if (!column) return;
    const isColored = column === this.getColumn("color");
    const buttons = column.categories.map((name, code) => {
      const swatch = createElement("span", { className: "swatch", hidden: !isColored });
      swatch.style.background = column.colors[code];
      const button = createElement("button", { title: `${formatCount(column.sizes[code])} cells` }, swatch, name);
      button.setAttribute("aria-pressed", Boolean(this.isolatedCodes.get(column)?.has(code)));
      button.addEventListener("click", () => button.setAttribute("aria-pressed", this.toggleCategory(column, code)));
      return button;
    });
    getElement("legend").replaceChildren(...buttons);
  }

  /** Add or remove an isolated category, and return whether it is now isolated. */
  toggleCategory(column, code) {
    const codes = this.isolatedCodes.get(column) ?? new Set();
    if (!codes.delete(code)) codes.add(code);
    if (codes.size) this.isolatedCodes.set(column, codes);
    else this.isolatedCodes.delete(column);
    this.paint();
    return codes.has(code);
  }

  /** Compute each cell's pixel value, and the order in which to paint the cells. */
  computeColors(column) {
    // Rare groups come first in the file, so the reverse order leaves them on top.
    const order = Array.from(column?.values ?? this.names, (_, index) => index).reverse();
    const missingPixel = toPixel(MISSING_COLOR);
    getElement("color-bar").replaceChildren();
    if (!column) return { order, pixels: order.map(() => toPixel(this.payload.palette[0])) };
    const { values } = column;
    if (column.categories) {
      const categoryPixels = column.colors.map(toPixel);
      return { order, pixels: Uint32Array.from(values, (code) => categoryPixels[code] ?? missingPixel) };
    }
    const [lower, upper, isClipped] = computeColorRange(values);
    const maxLevel = COLOR_SCALE_PIXELS.length - 1;
    const levels = values.map((value) => Math.round(maxLevel * Math.max(0, Math.min((value - lower) / (upper - lower), 1))));
    const gradient = createElement("span", { className: "gradient" });
    gradient.style.background = `linear-gradient(to right, ${COLOR_SCALE})`;
    const format = column.isGene ? (value) => value.toFixed(1) : formatNumber;
    const title = createElement("b", {}, column.title);
    const unit = createElement("span", { className: "note" }, column.unit ?? "");
    getElement("color-bar").append(title, format(lower), gradient, (isClipped ? "≥ " : "") + format(upper), unit);
    const measuredOrder = order.filter((index) => !Number.isNaN(values[index]));
    return {
      order: measuredOrder.sort((first, second) => levels[first] - levels[second]),
      pixels: Uint32Array.from(levels, (level) => COLOR_SCALE_PIXELS[level]),
    };
  }

  paint() {
    const column = this.getColumn("color");
    const { order, pixels } = this.computeColors(column);
    const filters = [...this.isolatedCodes];
    const isolated = order.filter((index) => filters.every(([{ values }, codes]) => codes.has(values[index])));
    const cellCount = column?.values.length ?? this.names.length;
    const background = { indices: Array.from({ length: cellCount }, (_, index) => index), pixel: BACKGROUND_PIXEL };
    // Unselected cells are gray, but stay in the foreground so that another lasso finds them.
    const isDimmed = (index) => this.selection.size > 0 && !this.selection.has(index);
    const shownPixels = this.selection.size ? pixels.map((pixel, index) => (isDimmed(index) ? BACKGROUND_PIXEL : pixel)) : pixels;
    for (const { umap, plot, isMember } of this.panels) {
      const indices = isolated.filter(isMember);
      const layers = [{ indices: indices.filter(isDimmed) }, { indices: indices.filter((index) => !isDimmed(index)) }];
      if (indices.length < cellCount) layers.unshift(background);
      const radius = Math.max(0.8, Math.min(plot.element.clientWidth / Math.sqrt(cellCount) / 3, 3.5));
      plot.setPoints({ x: umap.x, y: umap.y, pixels: shownPixels, layers, radius });
    }
    const descriptions = filters.map(([{ title, categories }, codes]) => `${title}: ${[...codes].map((code) => categories[code]).join(", ")}`);
    getElement("isolated").textContent = filters.length ? `${formatCount(isolated.length)} cells drawn of ${descriptions.join("; ")}` : "";
    getElement("isolation").hidden = !filters.length;
    getElement("sample-note").textContent = this.describeSample(cellCount);
  }

  describeSample(cellCount) {
    const total = formatCount(this.payload.cellCount);
    if (cellCount === this.payload.cellCount) return `All ${total} cells are drawn.`;
    let text = `A random sample of ${formatCount(cellCount)} of the ${total} cells is drawn, with rare groups kept and so overrepresented. Only drawn cells can be selected.`;
    if (cellCount < this.names.length) text += ` Colouring by a column draws ${formatCount(this.names.length)}.`;
    return text;
  }

  describeCell(index) {
    const lines = this.columns.map(({ title, categories, values, isGene }) => {
      if (categories) return `${title}: ${categories[values[index]] ?? "–"}`;
      const value = values[index] ?? NaN;
      return `${title}: ${isGene ? formatFixed(value, 2) : formatNumber(value)}`;
    });
    return [this.names[index], ...lines].join("\n");
  }

  selectCells(indices) {
    this.selection = new Set(indices);
    getElement("selection").hidden = !this.selection.size;
    getElement("selection-count").textContent = `${formatCount(this.selection.size)} cells selected`;
    this.paint();
  }

  saveSelection() {
    const label = formatCsvField(getElement("selection-label").value.trim() || "selected");
    const names = [...this.selection].map((index) => this.names[index]).sort();
    downloadText("selection.csv", `cell,selection\n${names.map((name) => `${formatCsvField(name)},${label}\n`).join("")}`);
  }
}

/** Color `names` in natural order, as the figures of the report do. */
function assignColors(names, palette) {
  const ranks = new Map([...names].sort(naturalOrder).map((name, rank) => [name, rank]));
  return names.map((name) => palette[ranks.get(name) % palette.length]);
}

/** Return the lowest value, a high quantile of the values above it, and whether any exceeds that. */
function computeColorRange(values) {
  const sorted = values.filter((value) => !Number.isNaN(value)).sort();
  const lower = sorted[0] ?? 0;
  const higherValues = sorted.filter((value) => value > lower);
  const upper = higherValues.at(-1 - Math.floor(CLIPPED_FRACTION * higherValues.length)) ?? lower + 1;
  return [lower, upper, sorted.at(-1) > upper];
}

function interpolatePixels(colors, count) {
  const channels = new Uint8Array(Uint32Array.from(colors, toPixel).buffer);
  const bytes = Uint8Array.from({ length: 4 * count }, (_, index) => {
    const position = (Math.floor(index / 4) / count) * (colors.length - 1);
    const start = 4 * Math.floor(position) + (index % 4);
    return channels[start] + (position % 1) * (channels[start + 4] - channels[start]);
  });
  return new Uint32Array(bytes.buffer);
}
