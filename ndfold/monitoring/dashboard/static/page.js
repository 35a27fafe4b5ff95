// Names of files and tensors are users' text. They enter the page only through `element`, as text nodes.

const INTERVAL = 500; // milliseconds, as between a worker's heartbeats
const PATIENCE = 10000;
const MOST_STAGES = 6; // that a row names

function element(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children);
  return made;
}

const count = (n) => n.toLocaleString("en");
const rate = (perSecond) => `${(perSecond / 1e9).toFixed(2)} GB/s`;
const sum = (values) => values.reduce((a, b) => a + b, 0);
const number = (text) => element("td.number", text);

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function bar(shares) {
  const parts = Object.entries(shares).map(([kind, share]) => {
    const part = element(`div.${kind}`);
    part.style.width = `${100 * (share || 0)}%`;
    return part;
  });
  return element("div.bar", ...parts);
}

function files({ sources, targets }) {
  const listed = (names) => names.flatMap((name, i) => [i ? ", " : "", element("code", name)]);
  return element("span.faint", ...listed(sources), targets.length ? " → " : "", ...listed(targets));
}

function moved({ bytes_exchanged, bytes_spilled }) {
  const amounts = Object.entries({ exchanged: bytes_exchanged, spilled: bytes_spilled });
  return amounts.flatMap(([how, bytes]) => (bytes ? element("small", `${size(bytes)} ${how}`) : []));
}

function totals({ running, workers, endings, bytes_read, bytes_exchanged, bytes_spilled }) {
  return [
    ["Running", count(running.length)],
    ["Reading", rate(sum(running.map((c) => c.bytes_per_second)))],
    ["Read in all", size(bytes_read), ...moved({ bytes_exchanged, bytes_spilled })],
    ["Done / failed / cancelled", [endings.done, endings.failed, endings.cancelled].map(count).join(" / ")],
    ["Workers / threads", `${count(workers.length)} / ${count(sum(workers.map((w) => w.threads)))}`],
  ].map(([name, value, ...more]) => element("div.card", element("dt", name), element("dd", value), ...more));
}

function runningCard(c) {
  const pace = element("span.pace", [c.backend, duration(c.seconds), rate(c.bytes_per_second)].filter(Boolean).join(" · "));
  const percent = element("strong", `${Math.floor(100 * c.fraction)}%`);
  const passes = c.passes.flatMap((pass, i) => [
    element("span", element("span.faint", `Stage ${i + 1} · `), pass.title),
    bar({ progress: pass.tasks_done / pass.tasks }),
    element("span.number", `${count(pass.tasks_done)} of ${count(pass.tasks)} tasks`),
    element("span.number.faint", `${size(pass.bytes_read)} of ${size(pass.bytes)}`, ...moved(pass)),
  ]);
  const heading = element("div.heading", element("h3", c.title), files(c), pace, percent);
  return element("article.card", heading, element("div.passes", ...passes));
}

function workerRow({ name, address, meter, bytes_on_disk }) {
  const worker = element("td", name, element("small", name === address ? "" : address));
  if (!meter) return element("tr", worker, spanning("td.faint", "No report yet"));
  const times = [meter.read_seconds, meter.kernel_seconds, meter.write_seconds];
  const [read, kernel, write] = times.map((seconds) => seconds / sum(times));
  return element(
    "tr",
    worker,
    element("td", meter.backend || "–"),
    element("td", meter.device || "–"),
    number(count(meter.tasks)),
    number(size(meter.bytes_read)),
    element("td.wide", bar({ read, kernel, write }), element("small", times.map(duration).join(" · "))),
    number(size(meter.workspace_bytes)),
    number(size(meter.workspace_peak_bytes)),
    number(count(meter.workspace_spills)),
    number(size(bytes_on_disk)),
  );
}

function stages({ passes }) {
  const titles = passes.map((pass) => pass.title);
  return (titles.length > MOST_STAGES ? [...titles.slice(0, MOST_STAGES - 1), `… ${count(titles.length)} in all`] : titles).join(" → ");
}

function recentRow(c) {
  return element(
    "tr",
    element("td", element(`span.state.${c.state}`, c.state), element("small", c.error)),
    element("td", c.title),
    element("td", files(c)),
    element("td", stages(c)),
    element("td.number", size(c.bytes_read), ...moved(c)),
    number(duration(c.seconds)),
    number(rate(c.bytes_per_second)),
    number(`${duration(c.seconds_ago)} ago`),
  );
}

function spanning(description, text) {
  return Object.assign(element(description, text), { colSpan: 10 });
}

function fill(id, children, otherwise) {
  document.getElementById(id).replaceChildren(...(children.length ? children : [otherwise]));
}

function draw(data) {
  fill("totals", totals(data));
  fill("running", data.running.map(runningCard), element("div.card.empty", "Nothing is running"));
  fill("workers", data.workers.map(workerRow), element("tr", spanning("td.empty", "No workers")));
  fill("recent", data.recent.map(recentRow), element("tr", spanning("td.empty", "Nothing has ended yet")));
}

function report(state, text = state) {
  const status = document.getElementById("status");
  if (status.textContent !== text) Object.assign(status, { className: `state ${state}`, textContent: text });
}

async function refresh() {
  const response = await fetch("ndfold/data.json", { signal: AbortSignal.timeout(PATIENCE) });
  const data = await response.json();
  // Drawing would drop the selection before it could be copied.
  if (!getSelection().isCollapsed) return report("paused", "paused while text is selected");
  draw(data);
  report("live");
}

async function poll() {
  if (!document.hidden) await refresh().catch(() => report("disconnected"));
  setTimeout(poll, INTERVAL);
}

poll();
