// What all charts share: a sharp canvas, the axis of windows, and a cursor for mouse, touch and keys.

const AXIS = 22,
  RIGHT = 6,
  FONT = "11px system-ui, sans-serif";
const KEYS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
  PageUp: [-10, 0],
  PageDown: [10, 0],
  Home: [-1e9, 0],
  End: [1e9, 0],
};
const NO_RECORD = "the validator has no record, which counts against nobody";

// `chart` gives: id, label, height, left, paint(context, box) and read(bin, row).
// One with rows also gives their uids and open(bin, row).
class Plot {
  static shown = [];

  constructor(chart) {
    this.chart = chart;
    this.canvas = el("canvas");
    this.cursor = el(chart.uids ? "div.cursor.cell" : "div.cursor", { hidden: "" });
    this.readout = el("p.readout", { id: `${chart.id}-readout` });
    this.node = el(
      "div.plot",
      {
        id: `${chart.id}-plot`,
        tabindex: 0,
        role: "application",
        style: { height: `${chart.height + AXIS}px` },
        "aria-label": `${chart.label}. Arrow keys move through it.`,
        "aria-describedby": this.readout.id,
        onpointerdown: (event) => this.point(event),
        onpointermove: (event) => this.point(event),
        onkeydown: (event) => this.key(event),
        onclick: (event) => event.pointerType === "mouse" && chart.open?.(...this.place()),
        // Only the chart in use is read aloud, or a live page would never stop talking.
        onfocus: () => this.readout.setAttribute("aria-live", "polite"),
        onblur: () => this.readout.removeAttribute("aria-live"),
      },
      this.canvas,
      this.cursor,
    );
    Plot.shown.push(this);
  }

  draw() {
    const { canvas, chart } = this,
      width = this.node.clientWidth,
      scale = devicePixelRatio;
    [canvas.width, canvas.height] = [width * scale, (chart.height + AXIS) * scale].map(Math.round);
    const context = canvas.getContext("2d"),
      inner = width - chart.left - RIGHT;
    context.scale(scale, scale);
    context.font = FONT;
    context.textBaseline = "middle";
    this.box = { left: chart.left, width: inner, height: chart.height, step: inner / range().length };
    chart.paint(context, this.box);
    windowAxis(context, this.box);
    this.show();
  }

  // The cursor is kept as a window and a uid, which mean the same after the bins widen or a row is added.
  place() {
    const kept = state.cursors[this.chart.id];
    return [binOf(kept?.window ?? range().last), Math.max(this.chart.uids?.indexOf(kept?.uid) ?? 0, 0)];
  }

  move(bin, row) {
    const uids = this.chart.uids ?? [];
    const window = firstOf(clamp(bin, 0, range().length - 1));
    state.cursors[this.chart.id] = { window, uid: uids[clamp(row, 0, uids.length - 1)] };
    this.show();
  }

  point(event) {
    const { left, top } = this.node.getBoundingClientRect(),
      { box } = this;
    const row = ((event.clientY - top) / box.height) * (this.chart.uids?.length ?? 0);
    this.move(Math.floor((event.clientX - left - box.left) / box.step), Math.floor(row));
  }

  key(event) {
    const [bin, row] = this.place(),
      by = KEYS[event.key];
    if (event.key === "Enter") this.chart.open?.(bin, row);
    if (!by || event.altKey || event.metaKey || (by[1] && !this.chart.uids)) return;
    event.preventDefault();
    this.move(bin + by[0], row + by[1]);
  }

  show() {
    const [bin, row] = this.place(),
      { box, chart } = this,
      tall = box.height / (chart.uids?.length || 1);
    const reading = range().records[bin] ? chart.read(bin, row) : NO_RECORD;
    this.readout.replaceChildren(...present([el("strong", null, binName(bin)), ": ", reading]));
    this.cursor.hidden = !state.cursors[chart.id];
    Object.assign(this.cursor.style, {
      left: `${box.left + (bin + (chart.uids ? 0 : 0.5)) * box.step}px`,
      top: `${row * tall}px`,
      width: `${chart.uids ? box.step : 0}px`,
      height: `${tall}px`,
    });
  }
}

// Round values from `low` to `high`, about `count` of them.
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least),
    power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((times) => times * power >= rough * 0.999);
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, i) => (first + i) * step);
}

function windowAxis(context, box) {
  const { first, last, width } = range(),
    edge = (window) => box.left + ((window - first) / width) * box.step;
  context.fillStyle = context.strokeStyle = tone("muted");
  context.textAlign = "center";
  for (const window of ticks(first, last, box.width / 52, 1)) {
    const text = whole(window),
      reach = context.measureText(text).width / 2;
    context.fillText(
      text,
      clamp(edge(window + 0.5), reach, box.left + box.width + RIGHT - reach),
      box.height + 13,
    );
  }
  context.lineWidth = 1;
  context.setLineDash([4, 3]);
  for (const [window] of report.run.amendments) {
    if (window > first && window <= last) segment(context, edge(window), 0, edge(window), box.height + 4);
  }
}

function segment(context, x0, y0, x1, y1) {
  context.beginPath();
  context.moveTo(x0, y0);
  context.lineTo(x1, y1);
  context.stroke();
}
