"use strict";
const POINTS = 120; // one a second
const perBatch = (change, name, scale) => (scale * change(`${name}_sum`)) / change(`${name}_count`);
const PLOTS = {
  "Examples a second": (change, seconds) => change("batch_size_sum") / seconds,
  "Examples a batch": (change) => perBatch(change, "batch_size", 1),
  "Queue wait, ms": (change) => perBatch(change, "queue_seconds", 1000),
  "Run time, ms": (change) => perBatch(change, "run_seconds", 1000),
};
const login = document.querySelector("#login");
const cards = new Map();
let key = "";
let before = null;

const made = (template) => document.getElementById(template).content.firstElementChild.cloneNode(true);
const shown = (x) => (Number.isFinite(x) ? x.toLocaleString("en", { maximumSignificantDigits: 3 }) : "–");

function parse(text) {
  return [...text.matchAll(/^abreast_(\w+)\{(.*)\} (\S+)$/gm)].map(([, name, labels, value]) => ({
    ...Object.fromEntries([...labels.matchAll(/(\w+)="([^"]*)"/g)].map((pair) => pair.slice(1))),
    name,
    value: Number(value),
  }));
}

function total(samples, name, fn) {
  const own = samples.filter((each) => each.name === name && (fn === undefined || each.function === fn));
  return own.reduce((sum, each) => sum + each.value, 0);
}

function cardOf(fn) {
  if (!cards.has(fn)) {
    const section = document.querySelector("main").appendChild(made("function"));
    section.querySelector("h2").textContent = fn;
    const plots = Object.entries(PLOTS).map(([title, measure]) => {
      const figure = section.querySelector(".plots").appendChild(made("plot"));
      figure.querySelector("figcaption").textContent = title;
      return { figure, measure, values: Array(POINTS).fill(NaN) };
    });
    cards.set(fn, { section, plots });
  }
  return cards.get(fn);
}

function draw({ figure, values }) {
  const peak = Math.max(0, ...values.filter(Number.isFinite));
  const steps = values.map((value, x) => {
    const move = Number.isFinite(values[x - 1]) ? "L" : "M";
    return Number.isFinite(value) ? `${move}${x} ${100 - (100 * value) / (peak || 1)}h0` : "";
  });
  figure.querySelector("path").setAttribute("d", steps.join(""));
  figure.querySelector(".now").textContent = shown(values.at(-1));
  figure.querySelector("small").textContent = `Peak ${shown(peak)} in the last 2 minutes`;
}

function verdict(size) {
  if (!Number.isFinite(size)) return "Idle";
  return size >= 1.5 ? "Batching" : "One at a time: requests do not overlap";
}

function show(samples) {
  const now = performance.now();
  for (const { function: fn } of samples.filter((each) => each.name === "batch_size_count")) {
    const { section, plots } = cardOf(fn);
    const change = (name) => (before ? total(samples, name, fn) - total(before.samples, name, fn) : NaN);
    for (const plot of plots) {
      const value = plot.measure(change, (now - before?.time) / 1000);
      plot.values = [...plot.values.slice(1), value >= 0 ? value : NaN]; // a restart resets the counts
      draw(plot);
    }
    const tier = samples.find((each) => each.name === "tier" && each.function === fn && each.value);
    section.querySelector(".tier").textContent = tier ? `tier: ${tier.abreast_tier}` : "";
    section.querySelector(".verdict").textContent = verdict(perBatch(change, "batch_size", 1));
    const kept = samples.filter((each) => each.code !== "guard_miss"); // the client sends those again
    const [examples, errors] = ["batch_size_sum", "errors_total"].map((name) => total(kept, name, fn));
    section.querySelector(".errors").textContent =
      `${examples.toLocaleString("en")} examples, ${errors.toLocaleString("en")} errors`;
  }
  before = { samples, time: now };
  const counts = { workers: "Workers up", queued_requests: "queued", worker_restarts_total: "restarts" };
  return Object.entries(counts).map(([name, title]) => `${title}: ${total(samples, name)}`).join(", ");
}

async function poll() {
  const state = document.querySelector("#state");
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const reply = await fetch("metrics", { headers, signal: AbortSignal.timeout(5000) });
    login.hidden = reply.status !== 401;
    if (reply.ok) state.textContent = show(parse(await reply.text()));
    else if (login.hidden) state.textContent = `The server answers ${reply.status}`;
    else state.textContent = key ? "That key is wrong" : "This server needs its API key";
  } catch {
    state.textContent = "The server does not answer";
  }
  setTimeout(poll, 1000);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  key = login.querySelector("input").value.trim();
});
poll();
