// The gene search, the chosen gene's summaries and test results, and the volcano plot.

const MAX_SUGGESTIONS = 12;
const TOP_GENE_COUNT = 20;
const SIGNIFICANT_STATUS = 1;
const UNITS = { counts: "ln(1 + counts per 10,000)", log: "log-normalised values", scaled: "scaled values", corrected: "corrected log expression" };

class GeneView {
  static async create(payload, cellView) {
    const ids = await unpackStrings(payload.genes.gene);
    const symbols = payload.genes.symbol ? await unpackStrings(payload.genes.symbol) : ids;
    const statusTexts = payload.tests && (await unpackStrings(payload.tests.statusTexts));
    return new GeneView(payload, cellView, ids, symbols, statusTexts);
  }

  constructor(payload, cellView, ids, symbols, statusTexts) {
    Object.assign(this, { payload, cellView, ids, symbols, statusTexts });
    this.hasFractions = ["counts", "log"].includes(payload.valueType);
    this.searchNames = [ids, symbols].map((names) => names.map((name) => name.toLowerCase()));
    this.summaryTables = payload.summaries.slice(1).map((summary) => new SummaryTable(summary, payload.palette, this.hasFractions));
    const input = getElement("gene");
    input.addEventListener("input", (event) => {
      const isSuggestionChosen = [undefined, "insertReplacementText"].includes(event.inputType);
      if (isSuggestionChosen) this.searchGene(input.value);
      else setOptions("gene-suggestions", this.findSuggestions(input.value).map((name) => [name, name]));
    });
    input.addEventListener("change", () => this.searchGene(input.value));
  }

  /** Find a gene by id or symbol, preferring the exact spelling. Return -1 if there is none. */
  findGene(query) {
    const exactIndices = [this.ids, this.symbols].map((names) => names.indexOf(query));
    const foldedIndices = this.searchNames.map((names) => names.indexOf(query.toLowerCase()));
    return [...exactIndices, ...foldedIndices].find((index) => index >= 0) ?? -1;
  }

  /** List the symbols that contain `text`, first those that start with it. */
  findSuggestions(text) {
    const query = text.trim().toLowerCase();
    const names = this.searchNames[1];
    const prefixMatches = this.symbols.filter((_, index) => names[index].startsWith(query));
    const innerMatches = this.symbols.filter((_, index) => names[index].indexOf(query) > 0);
    prefixMatches.sort((first, second) => first.length - second.length);
    return [...new Set([...prefixMatches, ...innerMatches])].slice(0, MAX_SUGGESTIONS);
  }

  searchGene(text) {
    const query = text.trim();
    const geneIndex = query ? this.findGene(query) : -1;
    let message = "";
    if (geneIndex >= 0) {
      this.showGene(geneIndex);
    } else if (query) {
      const suggestions = this.findSuggestions(query).slice(0, 5);
      message = `The data has no gene “${query}”.${suggestions.length ? ` Similar names: ${suggestions.join(", ")}.` : ""}`;
    }
    getElement("gene-message").textContent = message;
  }

  async showGene(geneIndex, isColored = true) {
    if (geneIndex === this.geneIndex && this.cellView.getColumn("color").isGene) return;
    this.geneIndex = geneIndex;
    const { summaries, tests, valueType } = this.payload;
    const [values, testRows, overall, ...summaryRows] = await Promise.all([
      readExpression(this.payload, geneIndex),
      tests && readGeneRows(tests, geneIndex, tests.contrasts.length),
      ...summaries.map((summary) => readGeneRows(summary, geneIndex, summary.rows.length)),
    ]);
    if (geneIndex !== this.geneIndex) return; // another gene was chosen meanwhile
    const symbol = this.symbols[geneIndex];
    const id = this.ids[geneIndex];
    this.cellView.setGene(symbol, values, UNITS[valueType], isColored);
    this.summaryTables.forEach((table, index) => table.render(summaryRows[index]));
    if (tests) this.renderTests(testRows);
    this.volcano?.markGene(geneIndex);
    getElement("gene-overview").textContent = this.describeGene(geneIndex, overall, testRows?.status);
    getElement("gene-title").textContent = symbol === id ? symbol : `${symbol} (${id})`;
  }

  describeGene(geneIndex, { fraction }, status) {
    const cellCount = formatCount(this.payload.cellCount);
    const sentences = [];
    if (this.hasFractions) {
      const percentage = formatPercentage(fraction[0], this.payload.summaries[0].decimals);
      sentences.push(fraction[0] > 0 ? `Detected in ${percentage} of cells.` : "Not detected in any cell.");
    }
    if (status) {
      const significantCount = status.filter((code) => code === SIGNIFICANT_STATUS).length;
      sentences.push(`Significant in ${significantCount} of ${status.length} tests, which are listed below.`);
    }
    sentences.push(`The tables use all ${cellCount} cells. Means are of ${UNITS[this.payload.valueType]}.`);
    const otherIds = this.ids.filter((_, index) => index !== geneIndex && this.symbols[index] === this.symbols[geneIndex]);
    if (otherIds.length) sentences.push(`Other genes with this symbol: ${otherIds.slice(0, 5).join(", ")}.`);
    return sentences.join(" ");
  }

  renderTests({ status, logFoldChange, logP, logAdjustedP }) {
    const { contrasts, omittedCount } = this.payload.tests;
    const rows = contrasts.map((contrast, index) => [
      formatContrast(contrast),
      formatFixed(logFoldChange[index], 2),
      formatPValue(logP[index]),
      formatPValue(logAdjustedP[index]),
      this.statusTexts[status[index]],
    ]);
    const table = createTable(["Test", "log₂ fold change", "p", "Adjusted p", "Result"], rows);
    table.querySelectorAll("tbody tr").forEach((row, index) => row.classList.toggle("significant", status[index] === SIGNIFICANT_STATUS));
    const heading = createElement("h3", {}, "Tests");
    const note = `To fit the file, the numbers of the ${formatCount(omittedCount)} least significant results of all genes were omitted.`;
    getElement("tests").replaceChildren(heading, table, createElement("p", { className: "note", hidden: !omittedCount }, note));
  }
}

/** A table of one gene's mean in each group, with a bar for each. */
class SummaryTable {
  constructor(summary, palette, hasFractions) {
    Object.assign(this, { summary, hasFractions });
    const { rows, title, pooledCount } = summary;
    const conditions = [...new Set(rows.map((row) => row.condition))];
    const colors = assignColors(conditions, palette);
    this.bars = rows.map(() => createElement("div", { className: "bar" }));
    this.means = rows.map(() => new Text());
    this.percentages = rows.map(() => new Text());
    const fields = rows.map(({ name, condition, cells }, index) => {
      this.bars[index].style.background = colors[conditions.indexOf(condition)];
      return [name, condition, this.bars[index], this.means[index], this.percentages[index], formatCount(cells)];
    });
    const table = createTable(["Group", "", "", "Mean", hasFractions ? "Detected" : "", "Cells"], fields);
    table.querySelectorAll("tbody tr").forEach((row, index) => row.classList.toggle("first", rows[index].name !== rows[index - 1]?.name));
    const note = `To fit the file, the ${formatCount(pooledCount)} smallest groups were pooled.`;
    this.element = createElement("div", { className: "summary", hidden: true }, createElement("h3", {}, title), table);
    if (pooledCount) this.element.append(createElement("p", { className: "note" }, note));
    getElement("summaries").append(this.element);
  }

  render({ mean, fraction }) {
    const { decimals } = this.summary;
    const measured = mean.filter((value) => !Number.isNaN(value));
    const lower = Math.min(0, ...measured);
    const span = Math.max(0, ...measured) - lower || 1;
    mean.forEach((value, index) => {
      this.bars[index].style.marginLeft = `${(100 * (Math.min(value || 0, 0) - lower)) / span}%`;
      this.bars[index].style.width = `${(100 * Math.abs(value || 0)) / span}%`;
      this.means[index].data = Number.isNaN(value) ? "not measured" : value.toFixed(decimals);
      this.percentages[index].data = this.hasFractions ? formatPercentage(fraction[index], decimals) : "";
    });
    this.element.hidden = false;
  }
}

class VolcanoView {
  constructor(geneView) {
    this.geneView = geneView;
    this.tests = geneView.payload.tests;
    getElement("volcano-section").hidden = false;
    setOptions("contrast", this.tests.contrasts.map((contrast, index) => [formatContrast(contrast), index]));
    getElement("contrast").addEventListener("change", () => this.render());
  }

  /** Draw the chosen contrast, and return its significant genes, the most significant first. */
  async render() {
    const contrastIndex = Number(getElement("contrast").value);
    const columns = await readColumns(this.tests, contrastIndex, this.tests.contrasts.length);
    if (contrastIndex !== Number(getElement("contrast").value)) return [];
    this.columns = columns;
    const { status, logFoldChange: x, logP: y } = columns;
    const tested = [...x.keys()].filter((index) => Number.isFinite(x[index] + y[index]));
    const significant = tested.filter((index) => status[index] === SIGNIFICANT_STATUS);
    significant.sort((first, second) => y[second] - y[first] || x[second] - x[first]);
    const xLimit = 1.06 * tested.reduce((limit, index) => Math.max(limit, Math.abs(x[index])), 1);
    const yLimit = 1.1 * tested.reduce((limit, index) => Math.max(limit, y[index]), 2);

    this.plot?.destroy();
    this.plot = new ScatterPlot(getElement("volcano"), {
      label: "Volcano plot",
      axisTitles: ["log₂ fold change", "−log₁₀ p"],
      describePoint: (index) => this.describeGene(index),
      onClick: (index) => this.chooseGene(index),
    });
    const dragMode = matchMedia("(pointer: coarse)").matches ? "" : "zoom";
    await this.plot.initialize({ x: [-xLimit, xLimit], y: [-0.03 * yLimit, yLimit] }, dragMode);
    const [upPixel, downPixel, otherPixel] = ["#d55e00", "#0072b2", MISSING_COLOR].map(toPixel);
    const pixels = status.map((code, index) => (code !== SIGNIFICANT_STATUS ? otherPixel : x[index] > 0 ? upPixel : downPixel));
    this.plot.setPoints({ x, y, pixels, layers: [{ indices: tested }, { indices: significant }], radius: 2.5 });
    this.markGene(this.geneView.geneIndex);

    const upCount = significant.filter((index) => x[index] > 0).length;
    getElement("volcano-note").textContent = tested.length
      ? `${formatCount(upCount)} genes are significantly higher (orange) and ${formatCount(significant.length - upCount)} lower (blue). Click a point or a name to look up its gene.`
      : this.geneView.statusTexts[status[0]];
    const buttons = significant.slice(0, TOP_GENE_COUNT).map((index) => {
      const label = `${this.geneView.symbols[index]} ${x[index] > 0 ? "↑" : "↓"}`;
      return createElement("button", { onclick: () => this.chooseGene(index) }, label);
    });
    getElement("top-genes").replaceChildren(...buttons);
    return significant;
  }

  chooseGene(geneIndex) {
    getElement("gene").value = this.geneView.symbols[geneIndex];
    getElement("gene-message").textContent = "";
    return this.geneView.showGene(geneIndex);
  }

  describeGene(index) {
    const { status, logFoldChange, logAdjustedP } = this.columns;
    return [
      this.geneView.symbols[index],
      `log₂ fold change: ${formatFixed(logFoldChange[index], 2)}`,
      `Adjusted p: ${formatPValue(logAdjustedP[index])}`,
      this.geneView.statusTexts[status[index]],
    ].join("\n");
  }

  markGene(geneIndex) {
    this.plot.markPoint(geneIndex, this.geneView.symbols[geneIndex]);
  }
}

function formatContrast({ group, comparison }) {
  return `${group}${comparison.startsWith("vs ") ? "" : ":"} ${comparison}`;
}

function formatPercentage(fraction, decimals) {
  if (Number.isNaN(fraction)) return "–";
  // The smallest stored fraction stands for every smaller one above zero.
  const prefix = Math.round(fraction * 10 ** decimals) === 1 ? "≤" : "";
  return `${prefix}${(100 * fraction).toFixed(decimals - 2)}%`;
}
