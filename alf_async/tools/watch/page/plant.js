// The plant's state, its buttons and keys, and what it does now.

import { byId, fill, make, news, number, pictures, request, sleep } from "./shared.js";

const KEYS = { escape: "stop", " ": "pause", r: "resume", c: "checkpoint", b: "rollback", y: "success", n: "failure", u: "unmark" };
const QUESTIONS = { resume: "The plant will reset and move. Is everyone clear of it?", rollback: "An earlier policy will drive the plant." };
const SILENT_MILLISECONDS = 1500;
const ARMED_MILLISECONDS = [400, 15000];  // A confirmation counts only within these, so a double tap is none.

let asked = null, heardAt = 0, seen = 0, presses = [], unsent = null;

export async function press(word, more = {}) {
  const body = JSON.stringify({ word, seen, source: Number(byId("env").value), ...more });
  try {
    await request("press", 3000, { method: "POST", headers: { "content-type": "application/json" }, body });
    unsent = null;
  } catch {
    const text = "It may not have reached the run. Use the terminal, or the plant's own stop.";
    unsent = { word, clock: new Date().toTimeString().slice(0, 8), is_done: false, text };
  }
  showPresses();
}

function choose(word) {
  dismiss();
  if (!(word in QUESTIONS)) return press(word);
  byId("question").textContent = QUESTIONS[word];
  byId("target").hidden = word !== "rollback";
  byId("confirm").hidden = false;
  const [from, until] = ARMED_MILLISECONDS;
  asked = { word, timers: [setTimeout(() => (byId("yes").disabled = false), from), setTimeout(dismiss, until)] };
}

function dismiss() {
  asked?.timers.forEach(clearTimeout);
  asked = null;
  byId("confirm").hidden = byId("yes").disabled = true;
}

byId("cancel").onclick = dismiss;
byId("yes").onclick = () => {
  press(asked.word, { to: byId("to").value });
  dismiss();
};
for (const button of document.querySelectorAll("[data-word]")) {
  button.onclick = () => {
    button.blur();  // or Enter would press it again
    choose(button.dataset.word);
  };
}
addEventListener("keydown", event => {
  const word = KEYS[event.key.toLowerCase()];
  if (event.key === "Enter" && asked) {
    event.preventDefault();
    if (!event.repeat) byId(event.target.id === "cancel" ? "cancel" : "yes").click();
  } else if (word && (word === "stop" || !(event.ctrlKey || event.metaKey || event.altKey || event.target.id === "to"))) {
    event.preventDefault();
    if (!event.repeat) choose(word);
  }
});

function showPresses() {
  fill(byId("presses"), [...presses, ...(unsent ? [unsent] : [])].reverse(), ({ word, clock, is_done, text }) => {
    const className = is_done === null ? "waiting" : is_done ? "done" : "failed";
    const heading = `${clock} ${word}: ${{ waiting: "waiting for the run", done: "done", failed: "not done" }[className]}`;
    return make("li", { className }, make("b", {}, heading), text && `\n${text.replace(/\nsteps .*/, "")}`);
  });
}

function showState(state, detail) {
  byId("banner").dataset.state = byId("state").textContent = state;
  byId("detail").textContent = detail;
  document.title = `${state} · ${byId("name").textContent}`;
  document.body.classList.toggle("stale", state === "out of touch");
}

function command([name, value, low, high, base]) {
  const track = make("div", { className: "track" });
  for (const [className, at] of [["sent", value], ["base", base]]) {
    if (![at, low, high].includes(null)) {
      track.append(make("i", { className, title: `${className} ${number(at)}` }));
      track.lastChild.style.left = `${100 * Math.min(Math.max((at - low) / (high - low || 1), 0), 1)}%`;
    }
  }
  const cells = [make("span", { title: name }, name), make("small", {}, number(low, 3)), track, make("small", {}, number(high, 3))];
  return make("div", { className: "command" }, ...cells, make("b", {}, number(value, 3)));
}

function show(now) {
  byId("name").textContent = now.name;
  showState(now.state, now.detail);
  presses = now.presses;
  showPresses();
  if (now.state === "out of touch") return;
  const envs = now.envs ?? [];
  fill(byId("env"), envs.map(env => env.source), source => make("option", {}, source));
  byId("env-choice").hidden = envs.length < 2;
  const env = envs.find(each => each.source === Number(byId("env").value)) ?? { commands: [], pictures: {} };
  byId("legend").hidden = env.commands.every(each => each[4] === null);
  const isOld = now.state === "moving" && now.age > 1;  // as in a long reset, or while the trainer is busy
  byId("live").classList.toggle("old", isOld);
  byId("driver").textContent = isOld ? `· no new step for ${Math.round(now.age)} s` : env.driver ? `· step ${env.step}, driven by ${env.driver}` : "";
  byId("driver").dataset.time = env.time ?? "";
  fill(byId("commands"), env.commands, command);
  const frames = Object.values(env.pictures);
  pictures(byId("cameras"), Object.keys(env.pictures)).forEach((image, at) => (image.src = `data:image/jpeg;base64,${frames[at]}`));
  fill(byId("figures"), now.progress?.split(" | ") ?? [], text => make("li", {}, text));
  news.dispatchEvent(new CustomEvent("now", { detail: now }));
}

function checkTouch() {
  if (Date.now() - heardAt > SILENT_MILLISECONDS && heardAt) {
    showState("out of touch", "This page has lost the watch command. The plant may be moving, and these buttons may not reach it.");
  }
}

async function follow() {
  for (let version = 0; ; ) {
    try {
      const now = await (await request(`now?after=${version}`, 5000)).json();
      [version, seen, heardAt] = [now.version, now.seen, Date.now()];
      show(now);
    } catch {
      await sleep(500);
    }
  }
}

dismiss();
setInterval(checkTouch, 200);
addEventListener("visibilitychange", checkTouch);  // A phone that wakes must not show what was true before.
follow();
