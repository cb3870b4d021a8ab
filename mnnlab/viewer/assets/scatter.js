// A scatter plot of many points. plotly provides the axes, zoom, pan and lasso. The points are
// painted on a canvas behind it: SVG is too slow for them, and WebGL is missing on some machines.

const HOVER_DISTANCE = 10; // CSS pixels
const CANVAS_SCALE = 2; // the browser's downscaling smooths the edges
const ZOOM_FACTOR = 1.5;
const PAN_KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] };

class ScatterPlot {
  /**
   * `options` has `label`, `describePoint(index)`, and optionally `axisTitles`,
   * `onClick(index)`, `onLasso(indices)` and `onViewChange(view)`.
   */
  constructor(parent, options) {
    this.options = options;
    this.margin = options.axisTitles ? { l: 62, r: 12, t: 12, b: 50 } : { l: 0, r: 0, t: 0, b: 0 };
    this.canvas = createElement("canvas");
    this.graph = createElement("div");
    this.marker = createElement("span", { className: "marker", hidden: true });
    this.element = createElement("div", { className: "point-plot", tabIndex: 0 }, this.canvas, this.graph, this.marker);
    this.element.setAttribute("role", "group");
    this.element.setAttribute("aria-label", `${options.label}. Arrow keys pan, + and - zoom, and 0 resets.`);
    parent.append(this.element);
    this.points = { x: [], y: [], pixels: [], layers: [], radius: 1 };
    this.element.addEventListener("keydown", (event) => this.handleKey(event));
    this.element.addEventListener("pointermove", (event) => this.handleHover(event));
    this.element.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && hideTooltip());
    this.element.addEventListener("pointerdown", (event) => this.handlePress(event));
    this.resizeObserver = new ResizeObserver(() => this.resize());
  }

  /** Create the axes. A view is `{x: [lower, upper], y: [lower, upper]}`. */
  async initialize(homeView, dragMode) {
    this.homeView = homeView;
    this.view = structuredClone(homeView);
    const [xaxis, yaxis] = ["x", "y"].map((name, index) => ({
      range: [...homeView[name]],
      visible: Boolean(this.options.axisTitles),
      title: { text: this.options.axisTitles?.[index] },
      showgrid: false,
      zeroline: false,
      showline: true,
      ticks: "outside",
    }));
    const layout = {
      ...this.measureSize(),
      xaxis,
      yaxis,
      margin: this.margin,
      font: PLOTLY_FONT,
      dragmode: dragMode || false,
      hovermode: false,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
    };
    // plotly starts a lasso only if some trace has markers.
    const placeholder = { type: "scatter", mode: "markers", x: [0], y: [0], opacity: 0 };
    const config = { displayModeBar: false, showTips: false, doubleClick: "reset", scrollZoom: !this.options.axisTitles };
    await Plotly.newPlot(this.graph, [placeholder], layout, config);
    this.graph.on("plotly_relayouting", (update) => this.handleRelayout(update, false));
    this.graph.on("plotly_relayout", (update) => this.handleRelayout(update, true));
    this.graph.on("plotly_selected", (event) => this.handleLasso(event?.lassoPoints));
    this.resizeObserver.observe(this.element);
  }

  destroy() {
    this.resizeObserver.disconnect();
    Plotly.purge(this.graph);
    this.element.remove();
  }

  measureSize() {
    return { width: this.element.clientWidth, height: this.element.clientHeight };
  }

  resize() {
    const size = this.measureSize();
    const { width, height } = this.graph.layout;
    if (size.width && (size.width !== width || size.height !== height)) {
      Plotly.relayout(this.graph, size);
      this.paint();
    }
  }

  /**
   * Set the coordinates, each point's pixel value, the radius, and `layers`: lists of point
   * indices, from bottom to top. A layer with its own `pixel` is background, and is not hovered.
   */
  setPoints(points) {
    this.points = points;
    this.paint();
  }

  /** Circle the point `index`, and label it with `text`. */
  markPoint(index, text) {
    this.markedIndex = index;
    this.marker.replaceChildren(createElement("b", {}, text ?? ""));
    this.positionMarker();
  }

  positionMarker() {
    const width = this.canvas.width / CANVAS_SCALE;
    const height = this.canvas.height / CANVAS_SCALE;
    const { toColumn, toRow } = this.createTransforms(width, height);
    const column = toColumn(this.points.x[this.markedIndex]);
    const row = toRow(this.points.y[this.markedIndex]);
    this.marker.hidden = !(column >= 0 && column <= width && row >= 0 && row <= height);
    this.marker.classList.toggle("right", column > width / 2);
    Object.assign(this.marker.style, { left: `${this.margin.l + column}px`, top: `${this.margin.t + row}px` });
  }

  setDragMode(dragMode) {
    Plotly.relayout(this.graph, { dragmode: dragMode || false });
  }

  setView(view) {
    return Plotly.relayout(this.graph, { "xaxis.range": [...view.x], "yaxis.range": [...view.y] });
  }

  /** Zoom in by `factor`, and pan by tenths of the view. */
  moveView(factor, steps = [0, 0]) {
    const [x, y] = [this.view.x, this.view.y].map(([lower, upper], index) => {
      const center = (lower + upper) / 2 + (steps[index] * (upper - lower)) / 10;
      const halfSpan = (upper - lower) / 2 / factor;
      return [center - halfSpan, center + halfSpan];
    });
    this.setView({ x, y });
  }

  handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in PAN_KEYS) this.moveView(1, PAN_KEYS[event.key]);
    else if (event.key === "+" || event.key === "=") this.moveView(ZOOM_FACTOR);
    else if (event.key === "-") this.moveView(1 / ZOOM_FACTOR);
    else if (event.key === "0") this.setView(this.homeView);
    else return;
    event.preventDefault();
  }

  handleRelayout(update, isFinal) {
    const previousView = JSON.stringify(this.view);
    for (const name of ["x", "y"]) {
      // During a drag, only the event has the current range.
      const range = this.graph.layout[`${name}axis`].range;
      this.view[name] = range.map((value, index) => update[`${name}axis.range[${index}]`] ?? value);
    }
    if (JSON.stringify(this.view) !== previousView) this.paint();
    if (isFinal) this.options.onViewChange?.(this.view);
  }

  handleHover(event) {
    const index = event.buttons && event.pointerType === "mouse" ? -1 : this.findNearestPoint(event);
    showTooltip(index < 0 ? "" : this.options.describePoint(index), event.clientX, event.clientY);
  }

  handlePress(press) {
    this.handleHover(press);
    // plotly covers the page during a drag, so the release does not reach this element.
    const handleRelease = (release) => {
      const isClick = Math.hypot(release.clientX - press.clientX, release.clientY - press.clientY) < 5;
      const index = isClick ? this.findNearestPoint(press) : -1;
      if (index >= 0) this.options.onClick?.(index);
    };
    addEventListener("pointerup", handleRelease, { once: true });
  }

  handleLasso(polygon) {
    if (!polygon) return;
    this.options.onLasso?.(this.findPoints((x, y) => isInsidePolygon(x, y, polygon)));
    setTimeout(() => Plotly.relayout(this.graph, { selections: [] }));
  }

  /** List the foreground points for which `predicate(x, y)` holds. */
  findPoints(predicate) {
    const { x, y, layers } = this.points;
    const foreground = layers.filter((layer) => !layer.pixel);
    return foreground.flatMap((layer) => layer.indices.filter((index) => predicate(x[index], y[index])));
  }

  findVisiblePoints() {
    const [left, right] = this.view.x;
    const [bottom, top] = this.view.y;
    return this.findPoints((x, y) => x >= left && x <= right && y >= bottom && y <= top);
  }

  findNearestPoint({ clientX, clientY }) {
    const box = this.canvas.getBoundingClientRect();
    const { toColumn, toRow } = this.createTransforms(box.width, box.height);
    const { x, y, layers } = this.points;
    const column = clientX - box.left;
    const row = clientY - box.top;
    let nearestIndex = -1;
    let minSquaredDistance = HOVER_DISTANCE ** 2;
    for (const layer of layers.filter((item) => !item.pixel)) {
      for (const index of layer.indices) {
        const squaredDistance = (toColumn(x[index]) - column) ** 2 + (toRow(y[index]) - row) ** 2;
        if (squaredDistance <= minSquaredDistance) {
          nearestIndex = index;
          minSquaredDistance = squaredDistance;
        }
      }
    }
    return nearestIndex;
  }

  createTransforms(width, height) {
    const [left, right] = this.view.x;
    const [bottom, top] = this.view.y;
    return {
      toColumn: (x) => ((x - left) / (right - left)) * width,
      toRow: (y) => ((top - y) / (top - bottom)) * height,
    };
  }

  paint() {
    const { l, r, t, b } = this.margin;
    const cssWidth = this.element.clientWidth - l - r;
    const cssHeight = this.element.clientHeight - t - b;
    if (cssWidth <= 0 || cssHeight <= 0) return;
    const width = CANVAS_SCALE * cssWidth;
    const height = CANVAS_SCALE * cssHeight;
    Object.assign(this.canvas, { width, height });
    Object.assign(this.canvas.style, { left: `${l}px`, top: `${t}px`, width: `${cssWidth}px`, height: `${cssHeight}px` });

    const { x, y, pixels, layers } = this.points;
    const zoom = (this.homeView.x[1] - this.homeView.x[0]) / (this.view.x[1] - this.view.x[0]);
    const radius = CANVAS_SCALE * Math.min(this.points.radius * Math.sqrt(Math.max(zoom, 1)), 5);
    const border = Math.ceil(radius);
    const offsets = listDiscOffsets(radius, width);
    const image = new ImageData(width, height);
    const buffer = new Uint32Array(image.data.buffer);
    const { toColumn, toRow } = this.createTransforms(width, height);
    for (const layer of layers) {
      for (const index of layer.indices) {
        const column = Math.round(toColumn(x[index]));
        const row = Math.round(toRow(y[index]));
        if (column >= border && column < width - border && row >= border && row < height - border) {
          const pixel = layer.pixel ?? pixels[index];
          const center = row * width + column;
          for (let offsetIndex = 0; offsetIndex < offsets.length; offsetIndex++) buffer[center + offsets[offsetIndex]] = pixel;
        }
      }
    }
    this.canvas.getContext("2d").putImageData(image, 0, 0);
    this.positionMarker();
  }
}

/** List the offsets of a disc's pixels from its center, in an image with rows of `width`. */
function listDiscOffsets(radius, width) {
  const offsets = [];
  const extent = Math.floor(radius);
  for (let row = -extent; row <= extent; row++) {
    for (let column = -extent; column <= extent; column++) {
      if (Math.hypot(row, column) <= radius) offsets.push(row * width + column);
    }
  }
  return Int32Array.from(offsets);
}

/** Test a point by the even-odd rule. */
function isInsidePolygon(x, y, polygon) {
  let isInside = false;
  for (let index = 0, previous = polygon.x.length - 1; index < polygon.x.length; previous = index++) {
    if (polygon.y[index] > y !== polygon.y[previous] > y) {
      const fraction = (y - polygon.y[index]) / (polygon.y[previous] - polygon.y[index]);
      if (x < polygon.x[index] + fraction * (polygon.x[previous] - polygon.x[index])) isInside = !isInside;
    }
  }
  return isInside;
}
