// A line chart. Each line has a label, a colour, and for each bin a value or null.

const PAD = 8;

// `band` is a low and a high line. `zero` keeps 0 in view.
function lineChart({ id, label, lines, format, tick = format, band, zero = false, height = 190 }) {
  const [low, high] = extent([...lines.map((line) => line.values), ...(band ?? [])], zero);
  const plot = new Plot({
    id,
    label,
    height,
    left: 52,
    read: (bin) => readLines(lines, bin, format),
    paint(context, box) {
      const x = (bin) => box.left + (bin + 0.5) * box.step;
      const y = (value) => PAD + ((high - value) / (high - low)) * (box.height - 2 * PAD);
      if (band) fillBand(context, band, x, y);
      valueAxis(context, box, ticks(low, high, 6), y, tick);
      for (const line of [...lines].reverse()) strokeLine(context, line, x, y);
    },
  });
  return [plot.node, lines.length > 1 && lineLegend(lines, band), plot.readout];
}

function extent(series, zero) {
  const values = series.flat().filter((value) => value != null);
  if (zero || !values.length) values.push(0);
  const low = Math.min(...values),
    high = Math.max(...values);
  // Also keeps a flat line off the edges.
  const slack = 0.05 * (high - low > 1e-6 * Math.abs(high) ? high - low : Math.abs(high) || 20);
  return [low === 0 ? 0 : low - slack, high + slack];
}

function valueAxis(context, box, values, y, format) {
  context.textAlign = "right";
  context.fillStyle = tone("muted");
  for (const value of values) {
    const level = Math.round(y(value)) + 0.5;
    context.strokeStyle = tone(value ? "rule" : "missed");
    segment(context, box.left, level, box.left + box.width, level);
    context.fillText(format(value), box.left - 6, level, box.left - 6);
  }
}

// The stretches without a gap, as lists of bins.
function stretches(values) {
  const found = [];
  values.forEach((value, bin) => {
    if (value == null) return;
    if (values[bin - 1] == null) found.push([]);
    found.at(-1).push(bin);
  });
  return found;
}

function fillBand(context, [lows, highs], x, y) {
  context.fillStyle = tone("band");
  for (const stretch of stretches(lows)) {
    context.beginPath();
    for (const bin of stretch) context.lineTo(x(bin), y(lows[bin]));
    for (const bin of stretch.reverse()) context.lineTo(x(bin), y(highs[bin]));
    context.fill();
  }
}

function strokeLine(context, { values, colour, dashed }, x, y) {
  context.strokeStyle = context.fillStyle = tone(colour);
  context.lineWidth = 1.75;
  context.lineJoin = "round";
  context.setLineDash(dashed ? [5, 3] : []);
  for (const stretch of stretches(values)) {
    context.beginPath();
    if (stretch.length === 1) {
      context.arc(x(stretch[0]), y(values[stretch[0]]), 2.5, 0, 2 * Math.PI);
      context.fill();
    } else {
      for (const bin of stretch) context.lineTo(x(bin), y(values[bin]));
      context.stroke();
    }
  }
}

function readLines(lines, bin, format) {
  const known = lines.filter((line) => line.values[bin] != null);
  return known.map((line) => `${line.label} ${format(line.values[bin])}`).join(" · ") || "nothing to show";
}

function lineLegend(lines, band) {
  const entries = new Map(lines.map((line) => [line.group ?? line.label, line]));
  return el(
    "ul.legend",
    null,
    [...entries].map(([label, { colour, dashed }]) => {
      const style = { color: tone(colour), borderTopStyle: dashed ? "dotted" : "solid" };
      return el("li", null, el("span.stroke", { style }), label);
    }),
    band &&
      el("li", null, el("span.swatch", { style: { background: tone("band") } }), "middle 80% of miners"),
  );
}
