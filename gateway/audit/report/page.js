"use strict";
// Whatever this takes from the log enters the page as a text node, never as markup.

const byId = (id) => document.getElementById(id);
const { rows: packed, about } = JSON.parse(byId("data").textContent);
byId("data").remove();
const rows = packed.slice(1).map(
  ([id, time, session, principal, tool, args, rule, status, group, details]) =>
    ({ id, time, session, principal, tool, arguments: args, rule, status, group, details }));
const { totals, series, verdict } = about;

const PAGE = 50;
const GROUPS = ["ok", "refused", "failed", "unknown", "open"];
const CONCERNS = [
  ["unknown", totals.statuses.unknown, "unknown outcome", "may or may not have taken effect"],
  ["blocked", totals.blocked, "sandbox block", "a tool reached beyond its grants"],
  ["refused", about.refused, "refusal", "did not run"],
];

const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 12 });
const count = (value, thing) => `${number(value)} ${thing}${value === 1 ? "" : "s"}`;
const moment = (time) => time.slice(0, 19).replace("T", " ");
const isIn = (row, group) => (group === "blocked" ? "blocked" in row.details : row.group === group);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function onClick(target, action) {
  target.addEventListener("click", (event) => { event.preventDefault(); action(); });
  return target;
}

const link = (text, action) => onClick(element("button", "link", text), action);

function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function showSummary() {
  const span = totals.first ? `${moment(totals.first)} to ${moment(totals.last)} UTC` : "No calls";
  const filters = Object.entries(about.filter).map(([name, value]) => `${name} ${value}`);
  byId("span").textContent = [span, ...filters].join(" · ");
  byId("verdict").className = verdict.fault ? "failed" : "ok";
  byId("verdict").textContent = verdict.fault
    ? `Verification failed. ${verdict.fault}`
    : `Log intact: ${count(verdict.records, "record")}, ` +
      (verdict.uncovered ? `the newest ${number(verdict.uncovered)} not yet signed` : "all signed");
  byId("footer").textContent = `Made ${moment(about.made)} UTC. Long values are cut; ` +
    "`gateway audit show ID` has the full record. " +
    (verdict.pruned ? `Pruned: ${count(verdict.pruned, "older record")}. ` : "") +
    (verdict.key ? `Signing key ${verdict.key}.` : "");
}

// `stacks` is a list of [class, label, values].
function chart(label, stacks) {
  const [width, height, left, top, bottom] = [570, 150, 46, 8, 128];
  const sums = Array.from({ length: series.length }, (_, i) =>
    stacks.reduce((sum, [, , values]) => sum + values[i], 0));
  const most = Math.max(...sums);
  if (!(most > 0)) return element("p", "quiet", "None in this period.");
  const unit = 10 ** Math.floor(Math.log10(most));
  const ceiling = unit * [2, 4, 6, 8, 10].find((steps) => steps * unit >= most * 0.999999);
  const scale = (bottom - top) / ceiling;
  const slot = (width - left) / series.length;
  const svg = drawing("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });
  for (const value of [0, ceiling / 2, ceiling]) {
    const y = bottom - value * scale;
    const text = value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 2 });
    svg.append(drawing("line", { x1: left, x2: width, y1: y, y2: y }),
      drawing("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, text));
  }
  const [from, to] = series.step < 60 ? [11, 19] : series.step < 86400 ? [5, 16] : [0, 10];
  const labelEvery = Math.ceil(series.length / 5);
  sums.forEach((_, i) => {
    const time = moment(new Date((series.start + i * series.step) * 1000).toISOString());
    const thickness = Math.min(slot * 0.8, 40);
    const x = left + i * slot + (slot - thickness) / 2;
    let y = bottom;
    for (const [tone, name, values] of stacks.filter(([, , values]) => values[i] > 0)) {
      const tall = Math.max(values[i] * scale, 1);
      y -= tall;
      svg.append(drawing("rect", { class: tone, x, y, width: thickness, height: tall },
        drawing("title", {}, `${time}: ${number(values[i])} ${name}`)));
    }
    if (i % labelEvery === 0 && x < width - 70) {
      svg.append(drawing("text", { x, y: height - 5 }, time.slice(from, to)));
    }
  });
  return svg;
}

function showCharts() {
  const groups = GROUPS.filter((group) => group in series.calls);
  byId("legend").append(...groups.map((group) => element("span", group, group)));
  byId("calls-chart").append(
    chart("Calls over time", groups.map((group) => [group, group, series.calls[group]])));
  const budgets = Object.entries(series.spend).sort(([a], [b]) => !a - !b)
    .map(([name, values]) => ["spend", name || "US dollars on models", values]);
  const choice = byId("budget");
  const draw = () => byId("spend-chart").replaceChildren(
    chart("Spend over time", budgets.slice(choice.selectedIndex, choice.selectedIndex + 1)));
  choice.append(...budgets.map(([, name]) => new Option(name)));
  choice.hidden = !budgets.length;
  choice.addEventListener("change", draw);
  draw();
}

function entry(row) {
  const made = byId("row").content.firstElementChild.cloneNode(true);
  const texts = {
    time: row.time.slice(5), ".session": row.session, ".status": row.status, ".rule": row.rule,
    "code b": row.tool, "code span": row.group === "turn" ? row.details.message : row.arguments,
  };
  for (const [part, text] of Object.entries(texts)) made.querySelector(part).textContent = text;
  made.querySelector(".status").classList.add(row.group);
  onClick(made.querySelector(".session"), () => narrow({ session: row.session }));
  made.addEventListener("toggle", () => {
    const fields = [...about.fields.map((name) => [name, row[name]]), ...Object.entries(row.details)];
    made.append(element("dl", "", ...fields.filter(([, value]) => value)
      .flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)])));
  }, { once: true });
  return made;
}

function showAttention() {
  const sections = CONCERNS.filter(([, total]) => total).map(([group, total, name, meaning]) => {
    const newest = rows.filter((row) => isIn(row, group)).slice(0, 3);
    const title = element("h3", "", count(total, name), element("span", "quiet", ` · ${meaning}`));
    const all = total > newest.length ? link("Show all", () => narrow({ group })) : "";
    return element("div", `concern ${group}`, element("div", "title", title, all), ...newest.map(entry));
  });
  const none = element("p", "quiet", "No unknown outcomes, sandbox blocks or refusals.");
  byId("attention").append(...(sections.length ? sections : [none]));
}

let session = null;
let matches = [];

function narrow(to) {
  session = to.session ?? null;
  byId("show").value = to.group ?? "";
  byId("search").value = "";
  byId("tool").selectedIndex = 0;
  search();
  byId("timeline").scrollIntoView();
}

function textOf(row) {
  row.text ??= [row.id, row.time, row.session, row.principal, row.tool, row.status,
    row.rule, row.arguments, ...Object.values(row.details)].join("\n").toLowerCase();
  return row.text;
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const group = byId("show").value;
  const tool = byId("tool").selectedIndex ? byId("tool").value : null;
  matches = rows.filter((row) => (session === null || row.session === session) &&
    (!group || isIn(row, group)) && (tool === null || (row.id && row.tool === tool)) &&
    words.every((word) => textOf(row).includes(word)));
  if (session !== null) matches.reverse();
  const calls = matches.reduce((sum, row) => sum + (row.group !== "turn"), 0);
  const partial = about.listed < totals.calls
    ? `. It holds the newest ${number(about.listed)}, and some older ones that were not ok.` : "";
  byId("found").textContent =
    `${count(calls, "call")}, ${session === null ? "newest" : "oldest"} first${partial}`;
  byId("session").hidden = session === null;
  byId("session").textContent = `× Session ${session}`;
  byId("rows").replaceChildren();
  showMore();
}

function showMore() {
  const shown = byId("rows").childElementCount;
  byId("rows").append(...matches.slice(shown, shown + (shown ? 4 * PAGE : PAGE)).map(entry));
  byId("more").hidden = byId("rows").childElementCount === matches.length;
}

function showTimeline() {
  const uses = new Map();
  for (const row of rows) if (row.id) uses.set(row.tool, (uses.get(row.tool) ?? 0) + 1);
  // A model can make up any number of names.
  const tools = [...uses].sort((a, b) => b[1] - a[1]).slice(0, 1000).map(([name]) => name).sort();
  byId("tool").append(new Option("Any tool", ""), ...tools.map((name) => new Option(name, name)));
  byId("show").append(new Option("Any outcome", ""),
    ...[...GROUPS, "blocked"].map((group) => new Option(group, group)));
  for (const id of ["search", "show", "tool"]) byId(id).addEventListener("input", search);
  byId("session").addEventListener("click", () => { session = null; search(); });
  byId("more").addEventListener("click", showMore);
  search();
}

showSummary();
showCharts();
showAttention();
showTimeline();
