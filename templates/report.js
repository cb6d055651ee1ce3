{% include "parts.js" %}
{% include "pick.js" %}
// Without scripts the page still reads, and links still open their results.

const PHONE = matchMedia("screen and (max-width: 64rem)");
const ROWS_ON_A_PHONE = 4;

function sortKey(body, column) {
  const cell = body.rows[0].cells[column];
  if (cell.classList.contains("none") || cell.dataset.v === "") return null;
  return "v" in cell.dataset ? Number(cell.dataset.v) : cell.textContent;
}

function makeSortable(table) {
  const titles = [...table.tHead.rows[0].cells], bodies = [...table.tBodies];
  const collator = new Intl.Collator(undefined, { numeric: true });
  titles.forEach((title, column) => {
    const button = element("button", {}, ...title.childNodes);
    title.append(button);
    button.onclick = () => {
      const [order, sign] = { ascending: ["descending", -1], descending: [null, 0] }[title.ariaSort] ?? ["ascending", 1];
      for (const other of titles) other.ariaSort = null;
      title.ariaSort = order;
      const rows = bodies.map((body) => [sortKey(body, column), body]);
      // What has no figure comes last, either way.
      if (sign) rows.sort(([a], [b]) => a === null || b === null ? (a === null) - (b === null)
        : sign * (typeof a === "number" ? a - b : collator.compare(a, b)));
      for (const [, body] of rows) table.append(body);
      table.dispatchEvent(new Event("change"));
    };
  });
}

function wordsOf(node) {
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT), found = [];
  while (walker.nextNode()) found.push(walker.currentNode.data);
  return plainly(found.join(" "));
}

// So that "ResNet-50" finds resnet50, and "vit_small" finds vit-small.
const plainly = (text) => text.toLowerCase().replace(/[-_]/g, "");

// Returns a menu for each column of names that has more than one value, with the test that a row must pass.
function menusFor(table) {
  const bodies = [...table.tBodies], collator = new Intl.Collator(undefined, { numeric: true });
  const menus = [...table.tHead.rows[0].cells].flatMap(({ textContent: title }, column) => {
    if (!["Workload", "Device", "Precision", "Batch", "Verdict"].includes(title)) return [];
    const valueOf = (body) => {
      const text = body.rows[0].cells[column].firstChild?.textContent.trim() ?? "";
      return title === "Precision" ? text.split(",")[0] : text;
    };
    const values = [...new Set(bodies.map(valueOf))].sort(collator.compare);
    const label = choice(title, title, [["", "all"], ...values.map((value) => [value, value])]);
    return values.length > 1 ? [[label, (body) => ["", valueOf(body)].includes(label.control.value)]] : [];
  });
  if (!table.querySelector(".older")) return menus;
  const runs = choice("Runs", "Runs", [["", "newest"], ["all", "older ones too"]]);
  return [...menus, [runs, (body) => runs.control.value || !body.classList.contains("older")]];
}

// The note under a matrix speaks only of the devices that have a cell among these rows.
function showUsualConditions(table, bodies) {
  const note = table.parentElement.querySelector(":scope > .usual");
  if (!note) return;
  const lines = [...note.querySelectorAll("li")];
  for (const line of lines) line.hidden = !bodies.some((body) => body.rows[0].cells[line.dataset.column].dataset.h);
  const shown = lines.filter((line) => !line.hidden), isCpu = (line) => line.textContent.includes("Processor: CPU");
  note.querySelector(".processors")?.toggleAttribute("hidden", new Set(shown.map(isCpu)).size < 2);
  note.hidden = shown.length < 2 && !bodies.some((body) => body.querySelector(".unlike"));
}

function makeFilterable(table) {
  const words = new Map([...table.tBodies].map((body) => [body, wordsOf(body.rows[0])])), menus = menusFor(table);
  const input = element("input", { type: "search", placeholder: "fp16 -cpu" }), count = element("output");
  const form = element("form", { className: "controls filter", ariaLabel: "Filter the rows" },
    ...menus.map(([label]) => label), element("label", {}, "Words", input), count);
  const more = element("button", { className: "rest" });
  let followed = null, isWhole = false;
  const update = () => {
    const terms = input.value.toLowerCase().split(/\s+/).filter((term) => term && term !== "-");
    const has = (text, term) => text.includes(plainly(term)) !== term.startsWith("-");
    const bodies = [...table.tBodies];
    const kept = bodies.filter((body) =>
      menus.every(([, passes]) => passes(body)) && terms.every((term) => has(words.get(body), term)));
    const matching = new Set(kept), first = new Set(isWhole ? kept : kept.slice(0, ROWS_ON_A_PHONE));
    for (const body of bodies) {
      body.hidden = body !== followed && !matching.has(body);
      body.classList.toggle("later", body !== followed && !first.has(body));
    }
    showUsualConditions(table, bodies.filter((body) => !body.hidden));
    const extra = followed && !matching.has(followed) ? ", and the row that you followed a link to" : "";
    count.value = kept.length < bodies.length ? `${kept.length} of ${bodies.length}${extra}` : "";
    Object.assign(more, { hidden: first.size === kept.length, textContent: `Show all ${kept.length} rows` });
  };
  form.oninput = () => { followed = null; update(); };
  form.onsubmit = (event) => event.preventDefault();
  more.onclick = () => { isWhole = true; update(); };
  table.addEventListener("change", update);
  table.addEventListener("follow", (event) => { followed = event.target; update(); });
  table.before(form);
  table.after(more);
  update();
}

function reveal(target) {
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target?.querySelector(":scope > details.whole")?.toggleAttribute("open", true);
  if (target?.tagName !== "TBODY") return;
  target.classList.remove("shut");
  target.dispatchEvent(new Event("follow", { bubbles: true }));
}

function foldForAPhone(section) {
  const summary = element("summary", {}, ...section.querySelectorAll(":scope > h2"));
  section.append(element("details", { className: "whole" }, summary, ...section.childNodes));
}

// On a narrow screen each task shows only its latency at first, so that several fit.
function shortenFastest(section) {
  const more = element("button", { className: "rest" }, "Show hardware, throughput and energy");
  more.onclick = () => { section.classList.remove("short"); more.remove(); };
  section.classList.add("short");
  section.append(more);
}

if (PHONE.matches) document.querySelectorAll("#fastest").forEach(shortenFastest);
for (const table of document.querySelectorAll("table.sorts")) {
  makeSortable(table);
  if (["all", "generating"].includes(table.id) || table.tBodies.length > 15) makeFilterable(table);
}
if (PHONE.matches) document.querySelectorAll("section:not(#answers, #fastest, #unranked, #results)").forEach(foldForAPhone);

document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#"]');
  const target = link && document.getElementById(link.hash.slice(1));
  if (target?.tagName !== "TBODY" || !target.contains(link)) return reveal(target);
  event.preventDefault();
  const wasOpen = target.rows[1].offsetHeight > 0;
  target.classList.toggle("open", !wasOpen);
  target.classList.toggle("shut", wasOpen);
});

function followTheAddress() {
  const target = document.getElementById(location.hash.slice(1));
  reveal(target);
  target?.scrollIntoView();
}
addEventListener("hashchange", followTheAddress);
followTheAddress();

// Paper cannot unfold.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details:not([open])")];
  for (const details of unfolded) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of unfolded) details.open = false;
});
