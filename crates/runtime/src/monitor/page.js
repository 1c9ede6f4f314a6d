// The status page's script. Names come from the source, so they only ever become text nodes.

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
// The rate is averaged over this many samples, since commits make it come in bursts.
const RATE_SAMPLES = 3;
const MAX_TABLE_ROWS = 100;
// More tables than this that go the same way are drawn as one box.
const MAX_ALIKE_BOXES = 4;
const BOX = { width: 190, height: 42, gapX: 60, gapY: 10, letters: 26 };

let previous = null;
let current = null;

const find = id => document.getElementById(id);
const number = value => value == null ? "unknown" : value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const time = seconds => seconds == null ? "none yet" : new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");
const hasProblem = table => table.error != null || table.phase === "held-back";

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(document.querySelector("svg").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const row = (tag, cells) => element("tr", ...cells.map(cell => element(tag, cell)));

function showSection(id, title, heads, rows) {
  const table = element("table", row("th", heads), ...rows.map(cells => row("td", cells)));
  find(id).replaceChildren(...(rows.length ? [element("h2", title), table] : []));
}

// How fast a figure of the status has grown since the last refresh, or null on the first.
function rateOf(read) {
  const seconds = previous ? current.updated_at - previous.updated_at : 0;
  return seconds > 0 ? Math.max(0, (read(current) - (read(previous) ?? 0)) / seconds) : null;
}

// Charts.

function plot(id, values, seconds) {
  const peak = Math.max(0, ...values);
  const step = 300 / Math.max(values.length - 1, 1);
  const points = values.map((value, index) => `${index * step},${98 - 96 * (value ?? 0) / Math.max(peak, 1)}`);
  const span = seconds < 120 ? counted(Math.round(seconds), "second") : counted(Math.round(seconds / 60), "minute");
  find(id).querySelector("polyline").setAttribute("points", points.join(" "));
  find(id).querySelector("b").textContent = number(values.at(-1));
  find(id).querySelector("small").textContent = `peak ${number(peak)} in the last ${span}`;
}

function showCharts(samples) {
  const seconds = samples.length ? samples.at(-1).time - samples[0].time : 0;
  const rates = samples.slice(1).map((sample, index) => {
    const earlier = samples[Math.max(0, index + 1 - RATE_SAMPLES)];
    return (sample.changes - earlier.changes) / Math.max(sample.time - earlier.time, 0.001);
  });
  plot("rate", rates, seconds);
  plot("lag", samples.map(sample => sample.lag_seconds), seconds);
}

// The flow.

// Returns the boxes by their keys. Each lists the keys of the boxes that feed it.
function flowGraph(status) {
  const boxes = new Map([["source", { kind: "source", label: status.source, detail: "source", inputs: [] }]]);
  const groups = new Map();
  for (const [id, table] of Object.entries(status.tables)) {
    const way = JSON.stringify([table.origin === "source" || id, table.readers, Object.keys(table.sinks), hasProblem(table)]);
    if (!groups.has(way)) groups.set(way, []);
    groups.get(way).push([id, table]);
  }

  const edges = [];
  for (const group of groups.values()) {
    for (const members of group.length > MAX_ALIKE_BOXES ? [group] : group.map(member => [member])) {
      const [id, table] = members[0];
      const changes = members.reduce((sum, [, member]) => sum + member.changes, 0);
      const key = `table ${id}`;
      boxes.set(key, {
        kind: hasProblem(table) ? "bad" : "table",
        label: members.length > 1 ? counted(members.length, "table") : id,
        detail: `${table.origin === "source" ? "" : `${table.origin}, `}${counted(changes, "change")}`,
        inputs: table.origin === "source" ? ["source"] : table.late_in ? [`table ${table.late_in}`] : [],
      });
      edges.push(...table.readers.map(reader => [key, `table ${reader}`]));
      edges.push(...Object.keys(table.sinks).map(sink => [key, `sink ${sink}`]));
    }
  }
  for (const sink of Object.keys(status.last_commits)) {
    boxes.set(`sink ${sink}`, { kind: "sink", label: sink, detail: "sink", inputs: [] });
  }
  for (const [from, to] of edges) boxes.get(to)?.inputs.push(from);
  return boxes;
}

// Gives each box a place: to the right of all that feed it, with the sinks in the last column.
function layOut(boxes) {
  const depthOf = box => box.depth ??= box.kind === "source" ? 0 : 1 + Math.max(0, ...box.inputs.map(key => depthOf(boxes.get(key))));
  const lastColumn = Math.max(...[...boxes.values()].map(depthOf));
  const columns = Array.from({ length: lastColumn + 1 }, () => []);
  for (const box of boxes.values()) columns[box.kind === "sink" ? lastColumn : box.depth].push(box);

  const rowHeight = BOX.height + BOX.gapY;
  const height = rowHeight * Math.max(...columns.map(column => column.length));
  columns.forEach((column, columnIndex) => column.forEach((box, rowIndex) => {
    box.x = 2 + columnIndex * (BOX.width + BOX.gapX);
    box.y = 2 + (height - column.length * rowHeight) / 2 + rowIndex * rowHeight;
  }));
  return { width: columns.length * (BOX.width + BOX.gapX) - BOX.gapX + 4, height };
}

function drawEdge(from, to) {
  const start = { x: from.x + BOX.width, y: from.y + BOX.height / 2 };
  const end = { x: to.x, y: to.y + BOX.height / 2 };
  const bend = end.x - BOX.gapX / 2;
  const curve = `M${start.x},${start.y} H${end.x - BOX.gapX} C${bend},${start.y} ${bend},${end.y} ${end.x},${end.y}`;
  return shape("path", { d: `${curve} m-7,-4 l7,4 l-7,4`, "data-from": from.label, "data-to": to.label });
}

function drawBox(box) {
  const label = box.label.length > BOX.letters ? `…${box.label.slice(1 - BOX.letters)}` : box.label;
  return shape("g", { class: box.kind, transform: `translate(${box.x} ${box.y})` },
    shape("title", {}, box.label),
    shape("rect", { width: BOX.width, height: BOX.height }),
    shape("text", { x: BOX.width / 2, y: 18 }, label),
    shape("text", { x: BOX.width / 2, y: 34, class: "detail" }, box.detail));
}

function showFlow(status) {
  const boxes = flowGraph(status);
  const size = layOut(boxes);
  const all = [...boxes.values()];
  const edges = all.flatMap(box => box.inputs.map(key => drawEdge(boxes.get(key), box)));
  find("flow").replaceChildren(shape("svg", { ...size, role: "img", "aria-label": "The flow of tables" }, ...edges, ...all.map(drawBox)));
}

// Tables.

function showTables() {
  const copies = new Map(current.copies.map(copy => [copy.table, copy]));
  const heldBack = new Map([...current.held_back, ...current.paused].map(held => [held.table, `${held.reason}\nfix: ${held.fix}`]));
  const urgency = table => hasProblem(table) ? 0 : ({ rebuilding: 1, copying: 1, waiting: 2 })[table.phase] ?? 3;
  const search = find("search").value.toLowerCase();
  const all = Object.entries(current.tables);
  const found = all.filter(([id]) => id.toLowerCase().includes(search)).sort(([, a], [, b]) => urgency(a) - urgency(b));

  const rows = found.slice(0, MAX_TABLE_ROWS).map(([id, table]) => {
    const copy = copies.get(id);
    const rate = rateOf(status => status.tables[id]?.changes);
    const sinks = Object.entries(table.sinks).map(([sink, ids]) => ids.join() === id ? sink : `${sink} (as ${ids.join(", ")})`);
    const made = row("td", [
      id,
      table.phase.replace("-", " ") + (table.rebuild_lag_seconds == null ? "" : `, ${number(table.rebuild_lag_seconds)} s behind`),
      copy ? `${number(copy.rows)} of about ${number(copy.estimated_rows)}` : number(table.changes),
      rate == null ? "" : number(rate),
      [...table.readers, ...sinks].join(", "),
      heldBack.get(id) ?? table.error ?? "",
    ]);
    made.className = hasProblem(table) ? "bad" : "";
    return made;
  });
  find("tables").replaceChildren(element("table", row("th", ["Table", "Phase", "Rows", "A second", "Goes to", "Problem"]), ...rows));
  const total = counted(all.length, "table");
  find("count").textContent = rows.length < all.length ? `${number(rows.length)} of ${total}, problems first` : total;
}

// The rest.

function showPhase(phase, isHealthy, problems) {
  find("phase").textContent = phase;
  find("phase").className = isHealthy ? "" : "bad";
  find("problems").textContent = problems.filter(Boolean).join("\n");
}

function showDetails(status) {
  const age = at => at == null ? "none yet" : `${number(Math.max(0, status.updated_at - at))} s ago`;
  showSection("sinks", "Sinks", ["Sink", "Last commit of changes"],
    Object.entries(status.last_commits).map(([sink, at]) => [sink, age(at)]));

  const share = rate => rate == null ? "" : `${number(Math.min(100, 100 * rate))} %`;
  showSection("stages", "Backpressure", ["Stage", "Share of the time at work"],
    Object.keys(status.backpressure_seconds).map(stage => [stage, share(rateOf(at => at.backpressure_seconds[stage]))]));

  showSection("watermarks", "Watermarks", ["Table", "Partition", "Event time"],
    Object.entries(status.watermarks).flatMap(([id, table]) =>
      table.partitions.map(partition => [id, partition.name, time(partition.time) + (partition.idle ? " (idle)" : "")])));

  showSection("figures", "State", ["Figure", "Value"], [
    ["Checkpoint", status.checkpoint ? `${status.checkpoint.id} at ${status.checkpoint.position_text}` : "none yet"],
    ...Object.entries(status.retained).map(([holder, bytes]) => [`Log kept by ${holder}`, `${number(bytes / 2 ** 20)} MiB`]),
    ...Object.entries(status.late_rows).map(([name, rows]) => [`Late rows in ${name}`, number(rows)]),
    ...Object.entries(status.state_bytes).map(([name, bytes]) => [`State of ${name}`, `${number(bytes / 2 ** 20)} MiB`]),
    ["Dead letters", number(status.dead_letters)],
    ["Recoveries", number(status.recoveries)],
  ]);
}

function show(status, samples) {
  previous = current;
  current = status;
  document.title = status.pipeline;
  find("name").textContent = status.pipeline;

  const heldBack = Object.values(status.tables).filter(table => ["held-back", "paused"].includes(table.phase)).length;
  const missing = heldBack > 0 && `The sinks lack ${counted(heldBack, "table")} that the file selects. See the list below.`;
  showPhase(status.phase, status.healthy, [status.error, missing, ...status.warnings]);
  showCharts(samples);
  showFlow(status);
  showTables();
  showDetails(status);
}

async function refresh() {
  const get = async path => (await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) })).json();
  try {
    show(...await Promise.all([get("status.json"), get("history.json")]));
  } catch (error) {
    showPhase("unreachable", false, [`The pipeline does not answer, so these figures are old (${error.message}).`]);
  }
  setTimeout(refresh, REFRESH_MS);
}

find("search").addEventListener("input", () => current && showTables());
refresh();
