// Draws what excerpt.py gives. Text enters the page only as `textContent`, an attribute, or paint on a canvas.
const RIGHT = 1, NOT_FINITE = 5;
const DOWN = 0, ACROSS = 1;
const MARGIN = { left: 44, top: 32, right: 14, bottom: 12 };
const MOST_HEIGHT = 320, LARGEST_CELL = 44, SMALLEST_CELL = 2, LEAST_VIEW = 8;
const ARRAYS = {
  float32: Float32Array, float64: Float64Array, int8: Int8Array, int16: Int16Array, int32: Int32Array,
  int64: BigInt64Array, uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

const find = (selector, within = document) => within.querySelector(selector);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const counted = (number) => number.toLocaleString("en");
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const kept = (axis) => axis.stop - axis.start;
const panels = ["expected", "actual", "error"].map((name) => ({ name, canvas: find(`#${name} canvas`) }));
const pictures = JSON.parse(find("#data").textContent).map(opened);
let picture, theme;

// The values

function opened(data) {
  const arrays = Object.entries(data.arrays).map(([name, { kind, bytes }]) => {
    const content = Uint8Array.from(atob(bytes), (character) => character.charCodeAt(0));
    return [name, new ARRAYS[kind](content.buffer)];
  });
  const axes = data.axes.map((axis, at) => ({ ...axis, stride: product(data.axes.slice(at + 1).map(kept)) }));
  const values = Object.fromEntries(arrays);
  for (const axis of axes) axis.profile = profile(axis, values.levels);
  return {
    ...data, ...values, axes,
    drawn: [undefined, undefined, ...data.drawn].slice(-2), // the axis that runs down, and the one across
    chosen: [...(data.worst ?? axes.map((axis) => axis.start))],
    zoom: 1,
  };
}

/** For each index along the axis, its highest level and how many of its elements are wrong. */
function profile(axis, levels) {
  const highest = new Int8Array(kept(axis)), wrong = new Uint32Array(kept(axis));
  levels.forEach((level, offset) => {
    const at = Math.floor(offset / axis.stride) % kept(axis);
    highest[at] = Math.max(highest[at], level);
    wrong[at] += level > RIGHT;
  });
  return { highest, wrong };
}

function offsetOf(index) {
  return picture.axes.reduce((sum, axis, at) => sum + (index[at] - axis.start) * axis.stride, 0);
}

/** The indices in view along one side: as many as fit with a cell each, on the page of the chosen element. */
function spanOf(side, pixels) {
  const at = picture.drawn[side], axis = picture.axes[at];
  if (!axis) return { start: 0, count: 1, most: 1 };
  const fitting = Math.max(LEAST_VIEW, Math.floor(pixels / SMALLEST_CELL));
  const most = kept(axis) <= fitting ? kept(axis) : 2 ** Math.floor(Math.log2(fitting));
  const zoomed = 2 ** Math.ceil(Math.log2(most)) / picture.zoom;
  const count = Math.min(most, Math.max(LEAST_VIEW, zoomed));
  const start = clamp(picture.chosen[at] - (picture.chosen[at] % count), axis.start, axis.stop - count);
  return { at, axis, start, count, most };
}

function indexAt(spans, cell) {
  const index = [...picture.chosen];
  spans.forEach((span, side) => span.axis && (index[span.at] = span.start + cell[side]));
  return index;
}

/** The row and column of an element, if it is in view. */
function cellOf(spans, index) {
  const cell = spans.map((span) => (span.axis ? index[span.at] - span.start : 0));
  const isInside = cell.every((at, side) => at >= 0 && at < spans[side].count);
  return isInside && offsetOf(indexAt(spans, cell)) === offsetOf(index) ? cell : null;
}

/** An element of the picture's expected or actual values, in no more digits than tell it from its neighbours. */
function spelt(values, offset) {
  const value = values[offset];
  if (picture.dtype === "bool") return String(Boolean(value));
  if (!picture.dtype.includes("float")) return String(value);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  if (picture.dtype === "float64") return String(value);
  // A reference is held wider than the result, and shows as many digits as the result can.
  const isExact = (digits) => values instanceof Float32Array && Math.fround(value.toPrecision(digits)) === value;
  return short(value, [6, 7, 8].find(isExact) ?? 9);
}

function short(value, digits) {
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  return size && (size < 1e-4 || size >= 10 ** Math.max(digits, 5)) ? rounded.toExponential() : String(rounded);
}

// Painting

function readTheme() {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const channels = (name) => [1, 3, 5].map((at) => parseInt(colour(name).slice(at, at + 2), 16));
  const zero = channels("zero"), ends = [channels("below"), channels("above")];
  const ramp = Array.from({ length: 129 }, (_, step) => {
    const end = ends[Number(step > 64)], far = Math.abs(step - 64) / 64;
    return `rgb(${zero.map((from, at) => Math.round(from + (end[at] - from) * far))})`;
  });
  const named = ["page", "ink", "quiet", "line", "mark"].map((name) => [name, colour(name)]);
  return { ...Object.fromEntries(named), ramp, levels: [0, 1, 2, 3, 4, 5].map((at) => colour(`level${at}`)) };
}

function cleared(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  return pen;
}

const snapped = (position) => Math.round(position * devicePixelRatio) / devicePixelRatio;
const plotWidth = (canvas) => canvas.clientWidth - MARGIN.left - MARGIN.right;

/** A cleared canvas, laid out as a grid of cells. */
class Plot {
  constructor(canvas, rows, columns, mostHeight, largestCell) {
    const width = Math.min(plotWidth(canvas), columns * largestCell * 2);
    // Cells are square, unless that would leave a sliver of a picture.
    const square = rows * clamp(width / columns, SMALLEST_CELL, largestCell);
    const height = clamp(square, Math.min(rows * 28, mostHeight / 2), mostHeight);
    Object.assign(this, { rows, columns, cellWidth: width / columns, cellHeight: height / rows });
    this.pen = cleared(canvas, Math.ceil(height) + MARGIN.top + MARGIN.bottom);
  }

  x(column) { return snapped(MARGIN.left + column * this.cellWidth); }

  y(row) { return snapped(MARGIN.top + row * this.cellHeight); }

  box(row, column, rows = 1, columns = 1) {
    return [this.x(column), this.y(row), this.x(column + columns) - this.x(column), this.y(row + rows) - this.y(row)];
  }

  cellAt(event) {
    const row = Math.floor((event.offsetY - MARGIN.top) / this.cellHeight);
    const column = Math.floor((event.offsetX - MARGIN.left) / this.cellWidth);
    return row >= 0 && row < this.rows && column >= 0 && column < this.columns ? [row, column] : null;
  }

  fill(colour, box) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(...box);
  }

  /** Numbers the cells along one side, the first of which holds index `start`. */
  ticks(side, start, step = 1) {
    const [cells, size] = side === DOWN ? [this.rows, this.cellHeight] : [this.columns, this.cellWidth];
    const room = side === DOWN ? 20 : 16 + this.pen.measureText(String(start + cells * step)).width;
    const every = 2 ** Math.max(0, Math.ceil(Math.log2(room / size)));
    Object.assign(this.pen, { fillStyle: theme.quiet, textAlign: side === DOWN ? "right" : "center", textBaseline: "middle" });
    for (let cell = (every - (start % every)) % every; cell < cells; cell += every) {
      const label = String(start + cell * step);
      if (side === DOWN) {
        this.pen.fillText(label, MARGIN.left - 6, this.y(cell + 0.5), MARGIN.left - 6);
        this.pen.fillRect(MARGIN.left - 4, this.y(cell + 0.5), 3, 1);
      } else {
        const end = this.pen.canvas.clientWidth - this.pen.measureText(label).width / 2;
        this.pen.fillText(label, Math.min(this.x(cell + 0.5), end), MARGIN.top - 10);
        this.pen.fillRect(this.x(cell + 0.5), MARGIN.top - 4, 1, 3);
      }
    }
  }

  heading(text) {
    Object.assign(this.pen, { fillStyle: theme.quiet, textAlign: "left", textBaseline: "middle" });
    this.pen.fillText(text, MARGIN.left, 7);
  }

  /** With a halo, so that it shows on any colour. */
  outline(colour, trace) {
    for (const [strokeStyle, lineWidth] of [[theme.page, 4], [colour, 2]]) {
      Object.assign(this.pen, { strokeStyle, lineWidth }).beginPath();
      trace(this.pen);
      this.pen.stroke();
    }
  }

  ring([row, column]) {
    const radius = clamp(Math.min(this.cellWidth, this.cellHeight) / 2 - 3, 8, 12);
    this.outline(theme.mark, (pen) => pen.arc(this.x(column + 0.5), this.y(row + 0.5), radius, 0, 2 * Math.PI));
  }

  frame([row, column]) {
    const [x, y, width, height] = this.box(row, column);
    this.outline(theme.ink, (pen) => pen.rect(x - 2, y - 2, width + 4, height + 4));
  }
}

function drawTiles(plot, spans) {
  const [left, top, width, height] = plot.box(0, 0, plot.rows, plot.columns);
  spans.forEach(({ axis, start, count }, side) => {
    // Lines closer than this would hide the cells.
    if (!axis?.tile || axis.tile * (side === DOWN ? plot.cellHeight : plot.cellWidth) < 6) return;
    for (let cell = axis.tile - (start % axis.tile); cell < count; cell += axis.tile) {
      const line = side === DOWN ? [left, plot.y(cell), width + 6, 1] : [plot.x(cell), top, 1, height + 6];
      plot.fill(theme.mark, line);
    }
  });
}

function drawPanels() {
  const spans = [spanOf(DOWN, MOST_HEIGHT), spanOf(ACROSS, plotWidth(panels[0].canvas))];
  const [rows, columns] = spans.map((span) => span.count);
  const cells = Array.from({ length: rows * columns }, (_, at) => [Math.floor(at / columns), at % columns]);
  const offsets = cells.map((cell) => offsetOf(indexAt(spans, cell)));
  const reach = reachOf(picture.expected, offsets) || reachOf(picture.actual, offsets) || 1;
  const shade = (value) =>
    Number.isFinite(value) ? theme.ramp[Math.round(64 + 64 * clamp(value / reach, -1, 1))] : theme.levels[NOT_FINITE];
  const worst = picture.worst && cellOf(spans, picture.worst), chosen = cellOf(spans, picture.chosen);
  const heading = spans.flatMap(({ axis, start, count }, side) => {
    const part = count < axis?.size ? `: ${start} to ${start + count - 1} of ${axis.size}` : "";
    return axis ? [`${"↓→"[side]} ${axis.name}${part}`] : [];
  });
  for (const panel of panels) {
    const plot = new Plot(panel.canvas, rows, columns, MOST_HEIGHT, LARGEST_CELL);
    offsets.forEach((offset, at) => {
      const colour = panel.name === "error" ? theme.levels[picture.levels[offset]] : shade(Number(picture[panel.name][offset]));
      plot.fill(colour, plot.box(...cells[at]));
    });
    drawTiles(plot, spans);
    spans.forEach((span, side) => span.axis && plot.ticks(side, span.start));
    plot.heading(heading.join("    "));
    if (String(chosen) !== String(worst)) plot.frame(chosen);
    if (worst) plot.ring(worst);
    panel.indexAt = (event) => plot.cellAt(event) && indexAt(spans, plot.cellAt(event));
  }
  for (const end of document.querySelectorAll(".low")) end.textContent = `≤ ${short(-reach, 3)}`;
  for (const end of document.querySelectorAll(".high")) end.textContent = `≥ ${short(reach, 3)}`;
  return spans;
}

/** The size at which colours are full. A few outliers would otherwise leave all the rest blank. */
function reachOf(values, offsets) {
  const sizes = Float64Array.from(offsets, (offset) => Math.abs(Number(values[offset])));
  const sorted = sizes.filter((size) => size && Number.isFinite(size)).sort();
  return sorted[Math.floor(sorted.length * 0.95)];
}

function drawMap() {
  const { levels, sparse, steps, worst } = picture.map;
  const plot = new Plot(find("#map canvas"), levels.length, levels[0].length, 160, 16);
  levels.forEach((line, row) => line.forEach((level, column) => {
    if (level < 0) return;
    const [x, y, width, height] = plot.box(row, column), inset = sparse[row][column] ? snapped(height / 4) : 0;
    plot.fill(theme.levels[RIGHT], [x, y, width, height]);
    plot.fill(theme.levels[level], [x, y + inset, inset ? Math.max(1, snapped(width / 2)) : width, height - 2 * inset]);
  }));
  steps.forEach((step, side) => step && plot.ticks(side, 0, step));
  if (worst) plot.ring(worst);
}

function drawSlider(axis, at, span) {
  const canvas = find("canvas", axis.control), pen = cleared(canvas, 24), width = canvas.clientWidth;
  const x = (index) => snapped(((index - axis.start) / kept(axis)) * width);
  const bars = Math.min(kept(axis), Math.floor(width / 2)), each = picture.levels.length / kept(axis);
  pen.fillStyle = theme.levels[RIGHT];
  pen.fillRect(0, 0, width, 24);
  for (let bar = 0; bar < bars; bar++) {
    const [from, to] = [bar, bar + 1].map((edge) => Math.floor((edge * kept(axis)) / bars));
    const level = axis.profile.highest.subarray(from, to).reduce((a, b) => Math.max(a, b));
    const share = axis.profile.wrong.subarray(from, to).reduce((a, b) => a + b) / (each * (to - from));
    const height = level > RIGHT ? 5 + 19 * share : 24, left = x(axis.start + from);
    pen.fillStyle = theme.levels[level];
    pen.fillRect(left, 24 - height, x(axis.start + to) - left, height);
  }
  const outline = (strokeStyle, from, count) => {
    const size = Math.max(3, x(from + count) - x(from) - 2);
    Object.assign(pen, { strokeStyle, lineWidth: 2 }).strokeRect(Math.min(x(from) + 1, width - size - 1), 1, size, 22);
  };
  if (span && span.count < kept(axis)) outline(theme.quiet, span.start, span.count);
  outline(theme.ink, picture.chosen[at], 1);
}

// The page

function readOut(index) {
  const offset = offsetOf(index), level = picture.levels[offset], score = picture.scores[offset];
  const size = Number.isFinite(score) && level < NOT_FINITE ? `, ${short(score, 3)}× its budget` : "";
  const facts = [
    ["", `${picture.name}[${index.join(", ")}]`],
    ["expected ", spelt(picture.expected, offset)],
    ["actual ", spelt(picture.actual, offset)],
    ...(level ? [["budget ", `± ${short(picture.budget[offset], 2)}`]] : []),
    ["", level ? (level > RIGHT ? "wrong" : "right") + size : "not judged"],
  ];
  find("#readout").replaceChildren(...facts.map(([label, text]) => {
    const fact = document.createElement("span");
    fact.append(label, Object.assign(document.createElement("b"), { textContent: text }), " ");
    return fact;
  }));
}

function draw() {
  theme = readTheme();
  const spans = drawPanels();
  picture.axes.forEach((axis, at) => {
    const side = picture.drawn.indexOf(at);
    find("select", axis.control).value = side < 0 ? "slice" : side;
    find("option", axis.control).disabled = side >= 0;
    find("input", axis.control).value = picture.chosen[at];
    find("output", axis.control).textContent = `${String(picture.chosen[at]).padStart(String(axis.size).length, "\u00a0")} of ${axis.size}`;
  });
  find("#map").hidden = product(spans.map((span) => span.count)) === product(picture.axes.map((axis) => axis.size));
  picture.axes.forEach((axis, at) => drawSlider(axis, at, spans.find((span) => span.at === at)));
  if (!find("#map").hidden) drawMap();
  find("#zoom-in").disabled = spans.every((span) => span.count <= LEAST_VIEW);
  find("#zoom-out").disabled = picture.zoom === 1;
  readOut(picture.chosen);
}

function choose(index) {
  picture.chosen = index.map((value, at) => clamp(value, picture.axes[at].start, picture.axes[at].stop - 1));
  draw();
}

function controlOf(axis, at) {
  const control = find("#axis").content.firstElementChild.cloneNode(true);
  const select = find("select", control), slider = find("input", control);
  control.hidden = axis.size === 1 && !picture.drawn.includes(at);
  find("b", control).textContent = axis.name;
  select.ariaLabel = `How ${axis.name} is drawn`;
  select.onchange = () => {
    const side = Number(select.value);
    if (picture.drawn[1 - side] === at) picture.drawn.reverse();
    else picture.drawn[side] = at;
    draw();
  };
  Object.assign(slider, { min: axis.start, max: axis.stop - 1, ariaLabel: `Index along ${axis.name}` });
  slider.oninput = () => choose(picture.chosen.with(at, slider.valueAsNumber));
  // A slider rounds to the nearest of its stops, which is not always the bar under the pointer.
  slider.onpointerdown = slider.onpointermove = (event) => {
    if (event.buttons !== 1) return;
    event.preventDefault();
    slider.focus();
    choose(picture.chosen.with(at, axis.start + Math.floor((event.offsetX / slider.clientWidth) * kept(axis))));
  };
  return control;
}

function show(next) {
  picture = next;
  const { axes, name, dtype, wrong, wrongKept } = picture, total = product(axes.map((axis) => axis.size));
  const cut = axes.filter((axis) => kept(axis) < axis.size).map((axis) => `${axis.name} from ${axis.start} to ${axis.stop - 1}`);
  find("#summary").textContent =
    `${name}[${axes.map((axis) => axis.size).join(", ")}], ${dtype}: ${counted(wrong)} of ${counted(total)} elements wrong`;
  find("#left-out").hidden = !cut.length;
  find("#left-out").textContent =
    `To keep this page small, it holds the values of ${cut.join(" and ")} only: ${counted(picture.levels.length)} elements, ` +
    `with ${counted(wrongKept)} of the ${counted(wrong)} that are wrong. The map of the whole result leaves nothing out.`;
  find("#tile").hidden = !axes.some((axis) => axis.tile);
  find("#tile span").textContent = `tiles of ${axes.map((axis) => axis.tile).join(" × ")}, each from one store`;
  find("#layout").textContent = picture.map.layout;
  find("#to-worst").disabled = !picture.worst;
  find("#axes").replaceChildren(...axes.map((axis, at) => (axis.control ??= controlOf(axis, at))));
  draw();
}

for (const panel of panels) {
  panel.canvas.onpointermove = (event) => readOut(panel.indexAt(event) ?? picture.chosen);
  panel.canvas.onpointerleave = () => readOut(picture.chosen);
  panel.canvas.onclick = (event) => choose(panel.indexAt(event) ?? picture.chosen);
}
find("#panels").onkeydown = (event) => {
  const moves = { ArrowUp: [DOWN, -1], ArrowDown: [DOWN, 1], ArrowLeft: [ACROSS, -1], ArrowRight: [ACROSS, 1] };
  const [side, step] = moves[event.key] ?? [], at = picture.drawn[side];
  if (at === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  choose(picture.chosen.with(at, picture.chosen[at] + step * (event.shiftKey ? 16 : 1)));
};
for (const [button, factor] of [["#zoom-in", 2], ["#zoom-out", 0.5]]) {
  find(button).onclick = () => {
    picture.zoom *= factor;
    draw();
  };
}
find("#to-worst").onclick = () => choose(picture.worst);
find("#choice").onchange = (event) => show(pictures[event.target.value]);
addEventListener("resize", draw);
matchMedia("screen and (prefers-color-scheme: dark)").onchange = draw;
show(pictures[find("#choice :checked").value]);
