"use strict";
// Without this the page still reads, and links still open their results.

function sortKey(body, column) {
  const cell = body.rows[0].cells[column];
  if (cell.classList.contains("none") || cell.dataset.v === "") return null;
  return "v" in cell.dataset ? Number(cell.dataset.v) : cell.textContent;
}

function makeSortable(table) {
  const titles = [...table.tHead.rows[0].cells];
  const collator = new Intl.Collator(undefined, { numeric: true });
  titles.forEach((title, column) => {
    const button = document.createElement("button");
    button.append(...title.childNodes);
    title.append(button);
    button.onclick = () => {
      const sign = title.ariaSort === "ascending" ? -1 : 1;
      for (const other of titles) other.ariaSort = null;
      title.ariaSort = sign > 0 ? "ascending" : "descending";
      const rows = [...table.tBodies].map((body) => [sortKey(body, column), body]);
      // What has no figure comes last, either way.
      rows.sort(([a], [b]) => a === null || b === null ? (a === null) - (b === null)
        : sign * (typeof a === "number" ? a - b : collator.compare(a, b)));
      for (const [, body] of rows) table.append(body);
    };
  });
}

function makeFilterable(table) {
  const words = (body) => {
    const walker = document.createTreeWalker(body.rows[0], NodeFilter.SHOW_TEXT), found = [];
    while (walker.nextNode()) found.push(walker.currentNode.data);
    return found.join(" ").toLowerCase();
  };
  const rows = [...table.tBodies].map((body) => [words(body), body]);
  const form = document.createElement("p");
  const input = document.createElement("input"), count = document.createElement("output");
  form.className = "filter";
  Object.assign(input, { type: "search", placeholder: "Filter: fp16 -cpu", ariaLabel: "Filter the rows" });
  form.append(input, count);
  table.before(form);
  input.oninput = () => {
    const terms = input.value.toLowerCase().split(/\s+/).filter((term) => term && term !== "-");
    for (const [text, body] of rows) {
      body.hidden = !terms.every((term) => term[0] === "-" ? !text.includes(term.slice(1)) : text.includes(term));
    }
    count.value = terms.length ? `${rows.filter(([, body]) => !body.hidden).length} of ${rows.length}` : "";
  };
}

for (const table of document.querySelectorAll("table.sorts")) {
  makeSortable(table);
  if (table.id === "all" || table.tBodies.length > 15) makeFilterable(table);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="#r"]');
  const body = link && document.getElementById(link.hash.slice(1));
  if (body?.tagName !== "TBODY") return;
  if (body.contains(link)) {
    event.preventDefault();
    const wasOpen = body.rows[1].offsetHeight > 0;
    body.classList.toggle("open", !wasOpen);
    body.classList.toggle("shut", wasOpen);
  } else {
    body.hidden = false;
    body.classList.remove("shut");
  }
});

// Paper cannot unfold.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details:not([open])")];
  for (const details of unfolded) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of unfolded) details.open = false;
});
