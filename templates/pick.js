// The controls of the report's answer, and the answer that they lead to.

const LIMITS = {
  latency: "Max latency, ms", throughput: "Min items/s", score: "Min score",
  energy: "Max mJ/item", memory: "Max memory, MB", drop: "Max drop, %",
};

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const note = (text, className = "note") => element("p", { className }, text);
const rowLink = (row, text) => element("a", { href: `#r${row}` }, text);
const named = (entrant) =>
  [rowLink(entrant.row, entrant.name), ...entrant.training ? [element("small", { className: "seeded" }, " (seeded)")] : []];

function questionOf({ contest, by, device, limits }, size) {
  const { scales } = contest;
  const terms = Object.entries(limits).map(([kind, limit]) => kind === "drop" ? `a loss of at most ${limit}%`
    : `${scales[kind].noun} at ${scales[kind].is_higher_better ? "least" : "most"} ${limit}${scales[kind].unit}`);
  const subject = `${contest.task}${size ? ` at ${size}` : ""}${device ? ` on ${device}` : ""}`;
  return `${subject}, by ${scales[by].noun}${terms.length ? `, with ${terms.join(" and ")}` : ""}`;
}

function bestParts(field, scales, best) {
  // A published score has no row of its own, so its source is named instead.
  const isPublished = typeof best.source === "string";
  const value = (kind, { text }) => kind !== "score" ? rowLink(best.row, text) : isPublished ? text : rowLink(best.source, text);
  return [
    element("h3", {}, best.name),
    element("dl", { className: "figures" }, ...Object.entries(best.figures).map(([kind, figure]) => element("div", {},
      element("dt", {}, scales[kind].noun), element("dd", {}, element("b", {}, value(kind, figure)))))),
    ...isPublished ? [note(`That score was published by ${best.source}.`, "note source")] : [],
    ...best.training ? [note(`${field.seeded} ${best.training}`, "training")] : [],
  ];
}

function whyNothingFits(field, { contest, device, size }, losers) {
  if (losers.length) return element("p", {}, "The nearest miss is ", ...named(losers[0][0]), `: ${losers[0][1]}.`);
  const barred = field.barred.find(([, its, , task]) => its === device && task === contest.task);
  if (barred && !size) return element("p", {}, rowLink(barred[2], barred[0]), ` is left out: ${barred[4]}.`);
  const others = [...new Set(entrantsOf(field, contest, "", size).map((entrant) => entrant.device))];
  return element("p", {}, `No such network was measured on ${device}. There are results for ${others.join(", ")}.`);
}

function omissionsOf({ contest, entrants, limits }) {
  const lossy = "drop" in limits || "score" in limits ? 0 : entrants.filter((entrant) => entrant.losses).length;
  const lacking = Object.keys(limits).filter((kind) => kind !== "drop")
    .map((kind) => [entrants.filter((entrant) => !entrant.figures[kind]).length, contest.scales[kind].noun]);
  return [
    ...lossy ? [`This leaves out ${counted(lossy, "engine")} that lost over 1% beyond chance.`] : [],
    ...lacking.filter(([count]) => count).map(([count, noun]) => `This leaves out ${counted(count, "cell")} with no figure for ${noun}.`),
  ];
}

function showAnswer(place, field, asked) {
  const { contest, entrants, limits, by } = asked, { scales } = contest;
  const { best, ties, losers, size, otherSizes } = decide(contest, entrants, limits, by);
  const question = questionOf(asked, size ?? asked.size);
  place.querySelector("article").replaceChildren(
    note(`${best ? "Best for" : "For"} ${question}`),
    ...best ? bestParts(field, scales, best) : [element("h3", {}, "Nothing fits"), whyNothingFits(field, asked, losers)],
    ...otherSizes.map((other) =>
      element("p", { className: "size" }, `At ${other.size}: `, ...other.best ? named(other.best) : ["nothing fits"])),
    ...omissionsOf(asked).map((text) => note(text)),
    ...contest.title ? [note(`The score is the ${contest.title}. ${contest.caveat}`)] : [],
  );
  const list = (className, pairs, summary) => pairs.length ? [element("details",
    { className, open: Boolean(place.querySelector(`.${className}[open]`)) },
    element("summary", {}, summary(counted(pairs.length, "other"))),
    element("ul", {}, ...pairs.map(([entrant, text]) => element("li",
      { className: entrant.training ? "has-seeded" : "" }, rowLink(entrant.row, entrant.name), `: ${text}`))))] : [];
  const described = (tie) => Object.entries(tie.figures).map(([kind, figure]) => `${scales[kind].noun} ${figure.text}`).join(", ");
  place.querySelector(".others").replaceChildren(
    ...list("ties", ties.map((tie) => [tie, described(tie)]), (others) => `The measurements cannot tell ${others} from it`),
    ...list("losers", losers, (others) => `Why ${others} lost`),
  );
}

// Returns the number, or a sentence that says what is wrong. A comma may be the decimal mark.
function limitIn(typed, kind, scales) {
  const text = typed.trim().replace("−", "-"), title = `${LIMITS[kind]} is "${typed.trim()}"`;
  if (/^-?[1-9]\d{0,2},\d{3}$/.test(text)) {
    return `${title}, which could be ${text.replace(",", "")} or ${text.replace(",", ".")}. Write one of those.`;
  }
  if (!/^-?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?$/i.test(text)) return `${title}. Give a number, such as 1.5.`;
  const limit = Number(text.replace(",", "."));
  // A plugin's score may be negative.
  if (limit < 0 && (kind !== "score" || scales.score.unit === "%")) return `${title}. Give a number of 0 or more.`;
  return kind === "drop" && limit >= 100 ? `${title}. Give a percentage below 100.` : limit;
}

// The controls outlive a reload, where the browser allows a file to store anything.
function keepAcrossReloads(form) {
  const key = `bench pick ${location.pathname}`;
  const textOf = (control) => control.selectedOptions?.[0]?.text ?? control.value;
  const controls = [...form.elements].filter((control) => control.name);
  try {
    const kept = JSON.parse(sessionStorage.getItem(key)) ?? {};
    for (const control of controls.filter(({ name }) => name in kept)) {
      const option = [...control.options ?? []].find(({ text }) => text === kept[control.name]);
      if (option || !control.options) control.value = option?.value ?? kept[control.name];
    }
    return () => sessionStorage.setItem(key, JSON.stringify(Object.fromEntries(controls.map((c) => [c.name, textOf(c)]))));
  } catch {
    return () => {};
  }
}

function addPickControls(place) {
  const field = JSON.parse(place.dataset.field);
  if (!field.contests.length) return;
  const same = (values) => [...new Set(values)].map((value) => [value, value]);
  const titles = field.contests.map(({ task, title }, index) => [index, title ? `${task}, ${title}` : task]);
  const reset = element("button", { type: "button" }, "Reset");
  const form = element("form", { className: "controls", ariaLabel: "Limits", autocomplete: "off" },
    choice("Task and data", "contest", titles),
    choice("Best by", "by", [["", "automatic"], ...same(["score", "latency", "throughput", "energy"])]),
    choice("Device", "device", [["", "any"], ...same(field.cells.map((cell) => cell.device))]),
    choice("Size", "size", [["", "each"], ...same(field.contests.flatMap(sizesOf))]),
    ...Object.entries(LIMITS).map(([name, title]) =>
      element("label", {}, title, element("input", { name, inputMode: "decimal" }))),
    reset);
  const controls = form.elements, keep = keepAcrossReloads(form);
  const update = () => {
    const contest = field.contests[controls.contest.value], sizes = sizesOf(contest);
    for (const option of controls.size.options) option.hidden = Boolean(option.value) && !sizes.includes(option.value);
    if (sizes.length < 2 || controls.size.selectedOptions[0].hidden) controls.size.value = "";
    controls.size.parentElement.hidden = sizes.length < 2;
    keep();
    const given = Object.keys(LIMITS).filter((kind) => controls[kind].value.trim())
      .map((kind) => [kind, limitIn(controls[kind].value, kind, contest.scales)]);
    const limits = Object.fromEntries(given), problems = given.filter(([, limit]) => typeof limit === "string");
    for (const kind in LIMITS) controls[kind].ariaInvalid = String(typeof limits[kind] === "string");
    if (problems.length) {
      place.querySelector("article").replaceChildren(
        element("h3", {}, "Correct the limit"), ...problems.map(([, problem]) => note(problem, "loss")));
      return place.querySelector(".others").replaceChildren();
    }
    const device = controls.device.value, size = controls.size.value, entrants = entrantsOf(field, contest, device, size);
    const by = controls.by.value || usualGoal(entrants, contest.scales, limits);
    showAnswer(place, field, { contest, entrants, limits, by, device, size });
  };
  form.oninput = update;
  form.onsubmit = (event) => event.preventDefault();
  reset.onclick = () => { form.reset(); update(); };
  place.querySelector("article").after(form);
  update();
}

document.querySelectorAll("#pick").forEach(addPickControls);
