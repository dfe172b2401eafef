// SPDX-License-Identifier: MIT
// The script of interactive.py's page. Names come from the traced machines, so they go into the page only as
// text nodes, and never to Plotly, which reads markup in its labels.
"use strict";

const COLUMNS = 450;
const REACH_PIXELS = 5;
const { directions, colours } = JSON.parse(document.getElementById("data").textContent);
const [plot, picker, chosen] = ["plot", "direction", "chosen"].map((id) => document.getElementById(id));
const view = { direction: null, whole: null, span: null, bars: [], width: 0, row: null };

async function unpack({ exact, deflated }) {
  const text = atob(deflated);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new (exact ? Float64Array : Float32Array)(await new Response(stream).arrayBuffer());
}

function unitFor(ns) {
  return [["s", 1e9], ["ms", 1e6], ["µs", 1e3]].find(([, size]) => Math.abs(ns) >= 0.9995 * size) ?? ["ns", 1];
}

function formatNs(ns) {
  const [unit, size] = unitFor(ns);
  const value = Math.abs(ns / size);
  return `${(ns / size).toFixed(unit === "ns" || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2)} ${unit}`;
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function key(layer, ...after) {
  return element("span", "nowrap", element("i", `key ${layer}`), layer, ...after);
}

// The slowest row of each column that is in view, and how many rows there are.
function barsIn({ start_ns, total_ns }, [from, to]) {
  const slowest = new Map();
  let count = 0;
  for (let row = 0; row < start_ns.length && start_ns[row] <= to; row++) {
    if (start_ns[row] < from) continue;
    const column = Math.floor(((start_ns[row] - from) / (to - from)) * COLUMNS);
    if (!(total_ns[slowest.get(column)] >= total_ns[row])) slowest.set(column, row);
    count++;
  }
  return [[...slowest.values()], count];
}

function slowestOf(rows) {
  const { total_ns } = view.direction.columns;
  return rows.reduce((best, row) => (best === null || total_ns[row] > total_ns[best] ? row : best), null);
}

function draw() {
  const { columns, layers, count } = view.direction;
  const length = view.span[1] - view.span[0];
  const [bars, inView] = barsIn(columns, view.span);
  const starts = bars.map((row) => columns.start_ns[row]);
  const gaps = starts.slice(1).map((start, at) => start - starts[at]).sort((a, b) => a - b);
  const width = Math.max(length / COLUMNS, Math.min(0.8 * (gaps[gaps.length >> 1] ?? length), length / 50));
  const top = bars.length ? columns.total_ns[slowestOf(bars)] : 1;
  const [unit, size] = unitFor(top);
  Object.assign(view, { bars, width });

  // Each layer is one outline, filled from zero behind those below it: far quicker than a shape for each bar.
  const ends = starts.map((start, at) => Math.min(start + width, starts[at + 1] ?? Infinity));
  const x = starts.flatMap((start, at) => [start, start, ends[at], ends[at]].map((ns) => ns / 1e9));
  const heights = bars.map(() => 0);
  const traces = layers.map(([layer, ns]) => ({
    x,
    y: bars.flatMap((row, at) => [0, (heights[at] += ns[row] / size), heights[at], 0]),
    mode: "none",
    fill: "tozeroy",
    fillcolor: colours[layer],
    hoverinfo: "none",
  }));
  const marked = view.row === null ? [] : [view.row];
  const mark = {
    x: marked.map((row) => (columns.start_ns[row] + width / 2) / 1e9),
    y: marked.map((row) => (columns.total_ns[row] + top / 25) / size),
    mode: "markers",
    marker: { symbol: "triangle-down", size: 10, color: "#222" },
    hoverinfo: "skip",
  };
  const layout = {
    height: 320,
    margin: { l: 60, r: 10, t: 10, b: 45 },
    font: { family: "system-ui, sans-serif", size: 12 },
    showlegend: false,
    hovermode: "x",
    hoverdistance: -1,
    xaxis: { title: { text: "seconds since the recording began" }, range: view.span.map((ns) => ns / 1e9) },
    yaxis: { title: { text: `latency (${unit})` }, range: [0, (1.1 * top) / size], fixedrange: true },
  };
  Object.assign(layout.xaxis, { showgrid: false, showspikes: false, zeroline: false, ticks: "outside" });
  const held = columns.journey.length;
  document.getElementById("shown").textContent =
    (bars.length < inView
      ? `Each bar is the slowest in ${formatNs(length / COLUMNS)}, of ${inView.toLocaleString("en")} in view.`
      : `${inView.toLocaleString("en")} in view.`) +
    (held < count
      ? ` The page holds ${held.toLocaleString("en")} of the ${count.toLocaleString("en")} that were traced:` +
        " the slowest, the slowest of each stretch, and a random part."
      : "");
  const options = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
  return Plotly.react(plot, [...traces.reverse(), mark], layout, options);
}

function find(number) {
  for (const direction of directions.filter(({ kind }) => kind === "Journey")) {
    const row = direction.columns.journey.indexOf(number);
    if (row >= 0) return [direction, row];
  }
  return null;
}

function fall(label, layer, since, ns, total, depth) {
  const bar = element("i", "");
  bar.style.left = `${(100 * Math.max(since, 0)) / total}%`;
  bar.style.width = `${(100 * Math.max(ns, 0)) / total}%`;
  const track = Object.assign(element("span", "track", bar), { title: layer });
  const name = element("span", layer === "part" || (layer === "server" && !depth) ? "part-name" : "point", label);
  return element("div", `fall ${layer} depth-${depth}`, name, track, element("span", "n", formatNs(ns)));
}

function note(...children) {
  return element("span", "note why", ...children);
}

// The rows of a journey, or of a request with those of its journeys under each part. `outer` is what was clicked.
function waterfall(direction, row, outer, depth) {
  const { columns, steps, evidence, remarks, runs } = direction;
  const number = columns.journey[row];
  const rows = remarks[number] ? [element("p", "note", remarks[number])] : [];
  let since = columns.start_ns[row] - outer.start;
  steps.forEach(({ name, layer, through }, at) => {
    const cell = at * columns.journey.length + row;
    const ns = columns.durations[cell];
    if (Number.isNaN(ns)) return;
    const line = fall(name, layer, since, ns, outer.total, depth);
    const [stack, ...notes] = evidence[number]?.[at] ?? [];
    const ahead = columns.ahead[cell];
    const packets = `${ahead} packet${ahead === 1 ? "" : "s"}`;
    if (ahead) notes.unshift(runs[at] ? `after ${packets} in one run of polling` : `behind ${packets}`);
    if (notes.length && 20 * ns >= outer.total) {
      line.append(note(notes.join("; ")), ...(stack ? [note(element("span", "point", stack))] : []));
    }
    rows.push(line);
    since += ns;
    for (const journey of (through ?? []).map((step) => columns[step]?.[row] ?? -1).filter((n) => n >= 0)) {
      rows.push(inner(journey, outer));
    }
  });
  return rows;
}

// One of a request's journeys, which is folded unless it took a good part of the time.
function inner(number, outer) {
  const found = find(number);
  if (!found) return element("p", "note depth-1", `Journey ${number} is not in this page.`);
  const ns = found[0].columns.total_ns[found[1]];
  const title = element("summary", "note depth-1", `Journey ${number}: ${formatNs(ns)}, ${found[0].name}`);
  return Object.assign(element("details", "", title, ...waterfall(...found, outer, 1)), { open: 4 * ns >= outer.total });
}

function choose(row) {
  if (row === null) return draw();
  const { columns, layers, kind, name, evidence } = view.direction;
  const [number, start, total] = [columns.journey[row], columns.start_ns[row], columns.total_ns[row]];
  const title = kind === "Round trip" ? `The round trip of journey ${number}` : `${kind} ${number}`;
  const journeys = kind === "Round trip" ? [number, columns.reply[row]] : [number];
  const option = journeys.map((each) => `--${kind === "Request" ? "request" : "journey"} ${each}`).join(" ");
  const lead = number in evidence ? "More:" : "The page has evidence only for the spikes. For this one:";
  const where = kind === "Journey" ? `, ${name}` : "";
  chosen.replaceChildren(
    element("h3", "", `${title}: ${formatNs(total)} at ${(start / 1e9).toFixed(3)} s${where}`),
    element("p", "note", ...layers.filter(([, ns]) => ns[row]).flatMap(([x, ns]) => [key(x, ` ${formatNs(ns[row])}`), " "])),
    ...waterfall(view.direction, row, { start, total: Math.max(total, 1) }, 0),
    element("p", "note", `${lead} `, element("span", "point", `timecapsule show RUN ${option}`)),
  );
  view.row = row;
  return draw();
}

function chooseSlowest() {
  return choose(slowestOf(barsIn(view.direction.columns, view.span)[0]));
}

function showDirection() {
  Object.assign(view, { direction: directions[picker.value], row: null });
  document.getElementById("legend").replaceChildren(...view.direction.layers.flatMap(([x]) => [key(x), " "]));
  chosen.replaceChildren();
  return chooseSlowest();
}

function zoom(span) {
  view.span = span;
  return draw();
}

// A spike is too thin to hit, so a click takes the tallest bar that is near.
function onClick({ event, points }) {
  const box = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const perPixel = (view.span[1] - view.span[0]) / box.width;
  const at = event ? view.span[0] + (event.clientX - box.left) * perPixel : points[0].x * 1e9;
  const away = (row) => Math.abs(view.direction.columns.start_ns[row] + view.width / 2 - at);
  const nearest = Math.min(...view.bars.map(away));
  choose(slowestOf(view.bars.filter((row) => away(row) <= Math.max(nearest, REACH_PIXELS * perPixel))));
}

async function start() {
  for (const [at, direction] of directions.entries()) {
    for (const name in direction.columns) direction.columns[name] = await unpack(direction.columns[name]);
    for (const layer of direction.layers) layer[1] = await unpack(layer[1]);
    if (direction.plotted) picker.append(new Option(direction.name, at));
  }
  const first = Math.min(...directions.map(({ columns }) => columns.start_ns[0]));
  const last = Math.max(...directions.map(({ columns }) => columns.start_ns.at(-1)));
  const margin = Math.max(last - first, 1e6) / 50;
  view.span = view.whole = [first - margin / 2, last + margin];
  await showDirection();
  plot.on("plotly_click", onClick);
  plot.on("plotly_relayout", () => zoom(plot.layout.xaxis.range.map((seconds) => seconds * 1e9)));
  picker.onchange = showDirection;
  document.getElementById("whole").onclick = () => zoom(view.whole);
  document.getElementById("slowest").onclick = chooseSlowest;
  document.body.dataset.ready = "";
}

start();
