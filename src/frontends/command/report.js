"use strict";
// Whatever comes from a run reaches the page as text, and never as markup.

const byId = (id) => document.getElementById(id);
const { title, differing, runs } = JSON.parse(byId("data").textContent);
const own = (object, name) => (Object.hasOwn(object, name) ? object[name] : undefined);
const namesIn = (part) => [...new Set(runs.flatMap((run) => Object.keys(run[part])))].sort();
const isNumber = (value) => typeof value === "number";
const shownRuns = () => runs.filter((run) => run.checkbox.checked && !run.label.hidden);
const themed = (name) => getComputedStyle(document.body).getPropertyValue(name);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function dot(run) {
  const made = element("i", { className: "dot" });
  made.style.background = run.color;
  return made;
}

function format(value) {
  if (value === undefined) return "";
  if (!isNumber(value)) return typeof value === "string" ? value : JSON.stringify(value);
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e9)) return Number(value.toPrecision(4)).toExponential();
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
}

// Scales: `share` maps a value to 0..1, or to NaN if it has no place.

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

function numberScale(values, logarithmic, margin = 0.05) {
  const map = (value) => (!isNumber(value) ? NaN : logarithmic ? Math.log10(value) : value);
  let [low, high] = extent(values.map(map).filter(Number.isFinite));
  if (low > high) [low, high] = [0, 1];
  const pad = high - low > Math.abs(low) * 1e-9 ? (high - low) * margin : Math.abs(low) * 0.1 || 1;
  [low, high] = [low - pad, high + pad];
  const share = (value) => (Number.isFinite(map(value)) ? (map(value) - low) / (high - low) : NaN);

  const multiples = (from, to, least = 0) => {
    const power = 10 ** Math.floor(Math.log10((to - from) / 5));
    const step = Math.max(least, power * [1, 2, 5, 10].find((factor) => power * factor >= (to - from) / 5));
    return Array.from({ length: 7 }, (_, i) => (Math.ceil(from / step) + i) * step);
  };
  let ticks = logarithmic ? multiples(10 ** low, 10 ** high) : multiples(low, high, values.every(Number.isInteger) ? 1 : 0);
  if (logarithmic && high - low > 2) ticks = multiples(low, high, 1).map((power) => 10 ** power);
  else if (logarithmic && high - low > 0.8) ticks = [0, 1, 2].flatMap((i) => [1, 2, 5].map((m) => m * 10 ** (Math.floor(low) + i)));
  return { share, ticks: ticks.filter((tick) => share(tick) >= 0 && share(tick) <= 1) };
}

function settingScale(values) {
  const distinct = [...new Set(values.map(format))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  if (values.every(isNumber) && distinct.length > 4) {
    const [low, high] = extent(values);
    return numberScale(values, low > 0 && high / low >= 20);
  }
  if (values.every(isNumber)) distinct.sort((a, b) => a - b);
  const places = new Map(distinct.map((text, i) => [text, (i + 0.5) / distinct.length]));
  return { share: (value) => places.get(format(value)), ticks: distinct.length <= 8 ? distinct : [], isList: true };
}

// A chart has a series of [x, y] points for each run, and names the point that is nearest to the pointer.

class Chart {
  constructor(parent, heading, { joins, describe, series, xScale }) {
    Object.assign(this, { joins, describe, series, xScale, canvas: element("canvas") });
    parent.append(element("div", { className: "card" }, element("h3", { title: heading }, heading), this.canvas));
    this.canvas.onmousemove = (event) => this.hover(event);
    this.canvas.onmouseleave = () => this.hover(null);
  }

  draw() {
    const { canvas } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);

    const all = shownRuns().map((run) => ({ run, points: this.series(run) }));
    const xs = this.xScale(all.flatMap(({ points }) => points.map((point) => point[0])));
    const ys = numberScale(all.flatMap(({ points }) => points.map((point) => point[1])), byId("log").checked);
    const toX = (value) => 52 + xs.share(value) * (width - 68);
    const toY = (value) => height - 22 - ys.share(value) * (height - 30);
    this.lines = all.map(({ run, points }) => ({ run, points: points.map(([x, y]) => [toX(x), toY(y), x, y]) }));

    Object.assign(pen, { font: "11px system-ui, sans-serif", fillStyle: themed("--faint"), strokeStyle: themed("--line") });
    pen.textAlign = "right";
    for (const tick of ys.ticks) {
      pen.stroke(new Path2D(`M52 ${Math.round(toY(tick)) + 0.5}H${width - 8}`));
      pen.fillText(format(tick), 46, toY(tick) + 4, 46);
    }
    if (this.joins) pen.fillText("step", 30, height - 4);
    pen.textAlign = "center";
    for (const tick of xs.ticks) pen.fillText(format(tick), toX(tick), height - 4, (width - 68) / xs.ticks.length);

    pen.globalAlpha = this.lines.length > 50 ? 0.4 : 0.9;
    for (const line of this.lines) this.trace(pen, line, this.lines.length > 50 ? 1 : 1.5);
    pen.globalAlpha = 1;
    this.picture = null;
  }

  trace(pen, { run, points }, weight) {
    Object.assign(pen, { strokeStyle: run.color, fillStyle: run.color, lineWidth: weight, lineJoin: "round" });
    const [line, marks] = [new Path2D(), new Path2D()];
    const isDrawn = (point) => this.joins && point !== undefined && !Number.isNaN(point[1]);
    points.forEach(([x, y], i) => {
      if (Number.isNaN(y)) return;
      if (isDrawn(points[i - 1])) return line.lineTo(x, y);
      line.moveTo(x, y);
      if (isDrawn(points[i + 1])) return;
      marks.moveTo(x, y);
      marks.arc(x, y, 2 + 1.5 * weight, 0, 2 * Math.PI);
    });
    pen.stroke(line);
    pen.fill(marks);
  }

  hover(event) {
    const { canvas } = this;
    const pen = canvas.getContext("2d");
    this.picture ??= pen.getImageData(0, 0, canvas.width, canvas.height);
    pen.putImageData(this.picture, 0, 0);
    const box = canvas.getBoundingClientRect();
    let nearest = { distance: Infinity };
    for (const line of event ? this.lines : []) {
      for (const point of line.points) {
        const distance = Math.hypot(box.left + point[0] - event.clientX, box.top + point[1] - event.clientY);
        if (distance < nearest.distance) nearest = { distance, line, point };
      }
    }
    const { line, point } = nearest;
    const tip = byId("tip");
    tip.hidden = !line;
    if (!line) return;
    this.trace(pen, line, 3);
    this.trace(pen, { run: line.run, points: [point] }, 2);
    tip.replaceChildren(dot(line.run), element("b", {}, line.run.name), element("div", {}, this.describe(point[2], point[3])));
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  }
}

// The table

const metricColumns = namesIn("metrics").map((name) => ({ name, isMetric: true, of: (run) => own(run.metrics, name) }));
const bestColumn = { name: "best checkpoint", of: (run) => run.best?.score ?? undefined };
const scoreColumns = [...(runs.some((run) => isNumber(run.best?.score)) ? [bestColumn] : []), ...metricColumns];
const settingColumns = differing.map((name) => ({ name, of: (run) => own(run.hyperparameters, name) }));
const columns = [
  { name: "name", of: (run) => run.name },
  { name: "status", of: (run) => run.status },
  { name: "step", of: (run) => run.global_step },
  ...settingColumns,
  ...scoreColumns,
];
for (const column of columns) column.className = runs.some((run) => isNumber(column.of(run))) ? "number" : "";
let sorting = { column: columns[0], sign: 1 };

function compare(a, b) {
  const [x, y] = [a, b].map(sorting.column.of);
  const [lacksX, lacksY] = [x, y].map((value) => value === undefined || value === null);
  if (lacksX || lacksY) return lacksX - lacksY;
  return sorting.sign * (isNumber(x) && isNumber(y) ? x - y : format(x).localeCompare(format(y), "en", { numeric: true }));
}

function rowOf(run) {
  const cells = columns.map((column) => {
    const value = column.of(run);
    const text = value === null && column.isMetric ? "nan" : format(value);
    return element("td", { className: column.className, title: isNumber(value) ? String(value) : text }, text);
  });
  cells[0].prepend(dot(run));
  Object.assign(cells[1], { title: run.message ?? "" }).dataset.status = run.status;
  return element("tr", {}, ...cells);
}

function drawTable() {
  const heads = columns.map((column) => {
    const head = element("th", { className: column.className, title: column.name }, column.name);
    if (column === sorting.column) head.ariaSort = sorting.sign > 0 ? "ascending" : "descending";
    head.onclick = () => {
      sorting = { column, sign: column === sorting.column ? -sorting.sign : 1 };
      drawTable();
    };
    return head;
  });
  const body = element("tbody", {}, ...shownRuns().sort(compare).map((run) => (run.row ??= rowOf(run))));
  byId("table").replaceChildren(element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body));
}

// Confusion matrices

function matrixCard(run, name, { classes, counts }) {
  const rows = counts.map((row, i) => {
    const total = Math.max(1, row.reduce((sum, count) => sum + count, 0));
    const cells = row.map((count) => {
      const cell = element("td", { className: "number" }, String(count));
      cell.style.background = `color-mix(in srgb, var(--accent) ${(60 * count) / total}%, transparent)`;
      return cell;
    });
    return element("tr", {}, element("td", {}, String(classes[i])), ...cells);
  });
  const heads = classes.map((label) => element("td", { className: "number" }, String(label)));
  const table = element("table", {}, element("tr", {}, element("td", {}, "true \\ predicted"), ...heads), ...rows);
  return element("div", { className: "card matrix" }, element("h3", {}, dot(run), `${run.name}: ${name}`), table);
}

function drawMatrices() {
  const most = 12;
  const all = shownRuns().flatMap((run) => Object.entries(run.matrices).map((entry) => [run, ...entry]));
  const cut = all.length > most ? `: the first ${most}; hide runs to see others` : "";
  byId("matrix-title").textContent = all.length ? `Confusion matrices${cut}` : "";
  byId("matrices").replaceChildren(...all.slice(0, most).map((parts) => matrixCard(...parts)));
}

// The page

const palette = ["#4269d0", "#efb118", "#ff725c", "#3ca951", "#a463f2", "#2bb8c4", "#ff8ab7", "#9c6b4e", "#97bbf5", "#9498a0"];
runs.forEach((run, i) => {
  run.color = palette[i] ?? `hsl(${(i * 137.5) % 360} 55% ${38 + (i % 3) * 9}%)`;
  run.checkbox = element("input", { type: "checkbox", checked: true });
  run.checkbox.style.accentColor = run.color;
  run.label = element("label", { title: run.name }, run.checkbox, element("span", {}, run.name));
  byId("switches").append(run.label);
});

byId("score").append(...scoreColumns.map(({ name }) => element("option", {}, name)));
byId("score").selectedIndex = Math.max(0, scoreColumns.findIndex((column) => column === bestColumn || /^val.*loss/.test(column.name)));
const score = () => scoreColumns[byId("score").selectedIndex];

const curves = namesIn("curves").map((name) => new Chart(byId("curves"), name, {
  joins: true,
  describe: (step, value) => `${name} is ${value} at step ${step}`,
  series(run) {
    const numbers = own(run.curves, name) ?? [];
    return Array.from({ length: numbers.length / 2 }, (_, i) => [numbers[2 * i], numbers[2 * i + 1]]);
  },
  xScale: (steps) => numberScale(steps, false, 0.01),
}));
const scatters = (score() ? settingColumns : []).map(({ name, of }) => new Chart(byId("scatters"), name, {
  joins: false,
  describe: (setting, value) => `${score().name} is ${format(value)} with ${name} ${format(setting)}`,
  series: (run) => (of(run) === undefined ? [] : [[of(run), score().of(run)]]),
  xScale: settingScale,
}));

function drawAll() {
  for (const run of runs) run.label.hidden = !run.name.toLowerCase().includes(byId("filter").value.toLowerCase());
  byId("summary").textContent = `${shownRuns().length} of ${runs.length} runs shown`;
  byId("scatter-title").textContent = scatters.length ? `Score against each hyperparameter: ${score().name}` : "";
  drawTable();
  drawMatrices();
  for (const chart of [...curves, ...scatters]) chart.draw();
}

for (const [id, checked] of [["all", true], ["none", false]]) {
  byId(id).onclick = () => {
    for (const run of runs) if (!run.label.hidden) run.checkbox.checked = checked;
    drawAll();
  };
}
document.title = byId("title").textContent = title;
document.querySelector("aside").oninput = onresize = matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
drawAll();
