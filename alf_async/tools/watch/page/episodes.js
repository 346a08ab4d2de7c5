// The curves of learning, the list of stored episodes, and one episode to scrub through.

import { press } from "./plant.js";
import { byId, fill, make, news, number, pictures, request, sleep } from "./shared.js";

const COLOURS = ["#1f5fbf", "#c77700", "#1d7a46", "#b3120c", "#7447b0", "#0e8a96", "#8a5a3c", "#c2418f"];
const EVENTS = ["handovers", "violations", "takeovers", "missed ticks"];
const SETTINGS = { displayModeBar: false, responsive: true, showTips: false };

// The library is large, so the state and the buttons do not wait for it.
const library = new Promise(onload => document.head.append(make("script", { src: "plotly.js", onload })));
const asText = text => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");  // Plotly reads tags in names.

let kind = "all", before = null, listed = [], episode = null, player = null, isFetchingFrames = false;

async function plot(element, lines, layout) {
  await library;
  const margin = { l: 50, r: layout.yaxis2 ? 45 : 10, t: 10, b: 40 };
  await Plotly.react(element, lines, { height: 240, margin, showlegend: false, uirevision: 1, ...layout }, SETTINGS);
}

function showCurves(curves, baseReturn) {
  const names = { return: "return", base: "the base alone", success: "success in the last 10", reward: "reward of a step" };
  const lines = Object.entries(curves).filter(([, [x]]) => x.length).map(([key, [x, y]]) => ({
    x, y, name: names[key], yaxis: key === "success" ? "y2" : "y", mode: key === "base" ? "markers" : x.length > 40 ? "lines" : "lines+markers",
    line: { color: COLOURS[Object.keys(names).indexOf(key)], width: 1.5 }, marker: { size: 5 },
  }));
  if (baseReturn != null && lines.length) {
    lines.push({ x: [0, lines[0].x.at(-1)], y: [baseReturn, baseReturn], name: "the base's mean", mode: "lines", line: { color: COLOURS[1], dash: "dash" } });
  }
  const yaxis2 = curves.success && { overlaying: "y", side: "right", range: [-0.03, 1.03], tickformat: ".0%", showgrid: false, tickmode: "linear", dtick: 0.25 };
  const xaxis = { title: { text: "minutes on the plant" }, rangemode: "tozero" };
  const text = JSON.stringify(lines);
  if (byId("returns").shownData === text) return;
  byId("returns").shownData = text;
  plot(byId("returns"), lines, { height: 280, xaxis, ...(yaxis2 && { yaxis2 }), dragmode: false, showlegend: true, legend: { orientation: "h", y: 1.18 } });
}

function playedCurves(played) {
  const minutes = played.map(([time]) => (time - played[0][0]) / 60);
  const recent = at => played.slice(Math.max(at - 9, 0), at + 1);
  const success = played.map((_, at) => recent(at).filter(each => each[2] === 1).length / recent(at).length);
  return { return: [minutes, played.map(each => each[1])], ...(played.some(each => each[2] >= 0) && { success: [minutes, success] }) };
}

function outcome(facts) {
  return [facts.outcome, ...EVENTS.filter(name => facts[name]).map(name => `${name === "takeovers" ? "steps by a person" : name}: ${facts[name]}`)].join("; ");
}

async function showOverview() {
  const overview = await (await request(`overview?kind=${kind}${before === null ? "" : `&before=${before}`}`)).json();
  listed = overview.episodes;
  byId("learning-title").textContent = player ? "Playing" : "Learning";
  showCurves(player ? playedCurves(player.played) : overview.curves, overview.base_return);
  const warnings = player ? player.warnings : overview.warnings;
  fill(byId("warnings"), [...warnings].reverse(), text => make("li", {}, text));
  byId("warned").hidden = !warnings.length;
  fill(byId("kinds"), Object.keys(overview.counts), name => make("button", { name, onclick: () => attempt(chooseKind, name) }));
  for (const button of byId("kinds").children) {
    button.textContent = `${button.name[0].toUpperCase()}${button.name.slice(1)} ${overview.counts[button.name]}`;
    button.ariaPressed = button.name === kind;
    button.disabled = !overview.counts[button.name];
  }
  fill(byId("episodes"), listed, facts => {
    const cells = [`${facts.number}${facts.source ? `, env ${facts.source}` : ""}`, facts.steps, number(facts.return), outcome(facts)];
    return make("tr", { episodeNumber: facts.number, onclick: () => attempt(open, facts.number) }, ...cells.map(cell => make("td", {}, cell)));
  });
  const fresh = listed.find(facts => facts.number === episode?.number);
  if (fresh) showTitle(fresh);
}

async function chooseKind(name) {
  [kind, before] = [name, null];
  await showOverview();
  if (name !== "all" && listed.length) await open(listed[0].number);
}

function showTitle(facts) {
  for (const row of byId("episodes").children) row.ariaSelected = row.episodeNumber === facts.number;
  byId("episode-title").textContent = `Episode ${facts.number}: return ${number(facts.return)}; ${outcome(facts)}`;
}

async function open(episodeNumber, place) {
  episode = await (await request(`episode/${episodeNumber}?kind=${kind}${place === undefined ? "" : `&place=${place}`}`)).json();
  byId("episode").hidden = false;
  showTitle(episode);
  byId("scrub").max = episode.length - 1;
  const events = [...episode.events, [episode.length - 1, "end"]];
  fill(byId("events"), events, ([at, name]) => make("button", { onclick: () => attempt(goTo, at) }, `${name} at ${at}`));
  byId("plots").querySelectorAll(".js-plotly-plot").forEach(old => Plotly.purge(old));
  byId("plots").replaceChildren(...episode.plots.map(({ title }) => make("div", {}, make("b", {}, title), make("div", {}), make("p", {}))));
  offerCsv(episode.start, episode.start + episode.seconds.length - 1);
  if (place === undefined) byId("episode").scrollIntoView({ block: "start" }), scrollBy(0, -byId("banner").offsetHeight - 8);
  await Promise.all(episode.plots.map(drawPlot));
  await goTo(episode.place);
}

const plotAt = index => byId("plots").children[index].children[1];

async function drawPlot({ lines, limits }, index) {
  const traces = lines.flatMap(({ name, values, base }, at) => {
    const trace = { x0: episode.start, y: values, name: asText(name), mode: "lines", line: { color: COLOURS[at % 8], width: 1.5 } };
    return base ? [trace, { ...trace, y: base, name: `base's ${trace.name}`, line: { ...trace.line, dash: "dot" } }] : [trace];
  });
  const across = y => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: "#d41710", width: 1, dash: "dash" } });
  const down = (x, color, width) => ({ type: "line", yref: "paper", y0: 0, y1: 1, x0: x, x1: x, line: { color, width } });
  const range = [episode.start, episode.start + episode.seconds.length - 1], element = plotAt(index);
  const events = episode.events.filter(([at, name]) => name !== "missed tick" && at >= range[0] && at <= range[1]);
  const shapes = [down(episode.place, "#111", 2), ...limits.map(across), ...events.map(([at]) => down(at, "#f0b8b5", 1))];
  await plot(element, traces, { height: 200, shapes, xaxis: { title: { text: "step" }, range }, yaxis: { fixedrange: true } });
  element.on("plotly_click", ({ points }) => attempt(goTo, points[0].x));
  element.on("plotly_relayout", change => {
    if (Object.keys(change).some(key => key.startsWith("xaxis"))) offerCsv(...element.layout.xaxis.range);
  });
}

function offerCsv(from, to) {
  const [start, last] = [Math.max(Math.ceil(from), 0), Math.min(Math.floor(to), episode.length - 1)];
  byId("csv").href = `episode/${episode.number}/csv?start=${start}&stop=${last + 1}`;
  byId("csv").textContent = `Steps ${start} to ${last} as CSV`;
}

async function goTo(place) {
  const at = place - episode.start;
  if (!(at in episode.seconds)) return open(episode.number, place);
  byId("scrub").value = episode.place = place;
  byId("moment").textContent = `Step ${place}, at ${episode.seconds[at].toFixed(2)} s${episode.drivers[at] ? `, driven by ${episode.drivers[at]}` : ""}`;
  episode.plots.forEach(({ lines }, index) => {
    plotAt(index).nextSibling.replaceChildren(...lines.map(({ name, values }, line) =>  // They serve as the legend.
      make("span", { style: `color: ${COLOURS[line % 8]}` }, `${name.replace(/.*(?=\[\d+\]$)/, "")} ${number(values[at])}\u2003`)));
    if (plotAt(index).layout) Plotly.relayout(plotAt(index), { "shapes[0].x0": place, "shapes[0].x1": place });
  });
  await showFrames();
}

// One frame is fetched at a time, however fast the slider moves, which leaves a connection free for a stop.
async function showFrames() {
  if (isFetchingFrames) return;
  isFetchingFrames = true;
  try {
    for (let shown; shown !== (shown = `episode/${episode.number}/frame?place=${episode.place}`); ) {
      for (const [camera, image] of pictures(byId("frames"), episode.cameras).entries()) {
        const picture = await (await request(`${shown}&camera=${camera}`)).blob();
        URL.revokeObjectURL(image.src);
        image.src = URL.createObjectURL(picture);
      }
    }
  } finally {
    isFetchingFrames = false;
  }
}

async function attempt(action, ...values) {
  try {
    await action(...values);
    byId("trouble").textContent = "";
  } catch (error) {
    byId("trouble").textContent = `The stored episodes cannot be shown. ${error.message}`;
  }
}

byId("scrub").oninput = ({ target }) => target.value - episode.start in episode.seconds && attempt(goTo, Number(target.value));
byId("scrub").onchange = ({ target }) => attempt(goTo, Number(target.value));
byId("newest").onclick = () => attempt(chooseKind, "all");
byId("older").onclick = () => {
  before = listed.at(-1)?.number ?? null;
  attempt(showOverview);
};
for (const button of document.querySelectorAll("[data-mark]")) {
  button.onclick = () => press(button.dataset.mark, { source: episode.source, time: episode.time });
}
news.addEventListener("now", ({ detail }) => (player = detail.played ? detail : null));

for (;;) {
  await attempt(showOverview);
  await sleep(1000);
}
