// The controls of the report's answer, and the answer that they lead to.

{% include "decision.js" %}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const note = (text, className = "note") => element("p", { className }, text);
const rowLink = (row, text) => element("a", { href: `#r${row}` }, text);
const named = (candidate) =>
  [rowLink(candidate.row, candidate.name), ...candidate.training ? [element("small", { className: "seeded" }, " (seeded)")] : []];

function questionOf({ group, by, device, limits, isPipeline }, size) {
  const { figures } = group;
  const terms = Object.entries(limits).map(([kind, limit]) => kind === "drop" ? `a loss of at most ${limit}%`
    : `${figures[kind].noun} at ${figures[kind].is_higher_better ? "least" : "most"} ${limit}${figures[kind].suffix}`);
  const subject = `${group.task}${size ? ` at ${size}` : ""}${device ? ` on ${device}` : ""}`;
  return `${subject}${isPipeline ? " as a whole pipeline" : ""}, by ${figures[by].noun}${terms.length ? `, with ${terms.join(" and ")}` : ""}`;
}

function bestParts(picker, figures, best) {
  // A published score has no row of its own, so its source is named instead.
  const isPublished = typeof best.source === "string";
  const value = (kind, { text }) => kind !== "score" ? rowLink(best.row, text) : isPublished ? text : rowLink(best.source, text);
  return [
    element("h3", {}, best.name),
    element("dl", { className: "figures" }, ...Object.entries(best.estimates).map(([kind, estimate]) => element("div", {},
      element("dt", {}, figures[kind].noun), element("dd", {}, element("b", {}, value(kind, estimate)))))),
    ...isPublished ? [note(`That score was published by ${best.source}.`, "note source")] : [],
    ...best.training ? [note(`${picker.seeded} ${best.training}`, "training")] : [],
  ];
}

function whyNothingFits(picker, { group, device, size }, losers) {
  if (losers.length) return element("p", {}, "The nearest miss is ", ...named(losers[0][0]), `: ${losers[0][1]}.`);
  const barred = picker.barred.find(([, its, , task]) => its === device && task === group.task);
  if (barred && !size) return element("p", {}, rowLink(barred[2], barred[0]), ` is left out: ${barred[4]}.`);
  const others = [...new Set(candidatesOf(picker, group, "", size).map((candidate) => candidate.device))];
  return element("p", {}, `No such network was measured on ${device}. There are results for ${others.join(", ")}.`);
}

function omissionsOf({ group, candidates: all, limits, isPipeline }) {
  const candidates = all.filter((candidate) => !whyApart(candidate, isPipeline)), plain = all.length - candidates.length;
  const lossy = "drop" in limits || "score" in limits ? 0 : candidates.filter((candidate) => candidate.losses).length;
  const lacking = Object.keys(limits).filter((kind) => kind !== "drop")
    .map((kind) => [candidates.filter((candidate) => !candidate.estimates[kind]).length, group.figures[kind].noun]);
  const tokens = candidates.some((candidate) => candidate.estimates.tokens) ? ", or changed over 10% of the next tokens," : "";
  return [
    ...isPipeline && plain ? [`This leaves out ${counted(plain, "cell")} that timed an engine alone.`] : [],
    ...!isPipeline && all.some((candidate) => candidate.estimates.pipeline)
      ? ["This ranks engines alone. A pipeline's figure, as the goal or as a limit, ranks the whole job."] : [],
    ...lossy ? [`This leaves out ${counted(lossy, "engine")} that lost over 1%${tokens} beyond chance.`] : [],
    ...lacking.filter(([count]) => count).map(([count, noun]) => `This leaves out ${counted(count, "cell")} with no figure for ${noun}.`),
  ];
}

function showAnswer(place, picker, asked) {
  const { group, candidates, limits, by } = asked, { figures } = group;
  const { best, ties, losers, size, otherSizes } = decide(group, candidates, limits, by, asked.isPipeline);
  const question = questionOf(asked, size ?? asked.size);
  place.querySelector("article").replaceChildren(
    note(`${best ? "Best for" : "For"} ${question}`),
    ...best ? bestParts(picker, figures, best) : [element("h3", {}, "Nothing fits"), whyNothingFits(picker, asked, losers)],
    ...otherSizes.map((other) =>
      element("p", { className: "size" }, `At ${other.size}: `, ...other.best ? named(other.best) : ["nothing fits"])),
    ...omissionsOf(asked).map((text) => note(text)),
    ...group.title ? [note(`The score is the ${group.title}. ${group.caveat}`)] : [],
  );
  const list = (className, pairs, summary) => pairs.length ? [element("details",
    { className, open: Boolean(place.querySelector(`.${className}[open]`)) },
    element("summary", {}, summary(counted(pairs.length, "other"))),
    element("ul", {}, ...pairs.map(([candidate, text]) => element("li",
      { className: candidate.training ? "has-seeded" : "" }, rowLink(candidate.row, candidate.name), `: ${text}`))))] : [];
  const described = (tie) => Object.entries(tie.estimates).map(([kind, estimate]) => `${figures[kind].noun} ${estimate.text}`).join(", ");
  place.querySelector(".others").replaceChildren(
    ...list("ties", ties.map((tie) => [tie, described(tie)]), (others) => `The measurements cannot tell ${others} from it`),
    ...list("losers", losers, (others) => `Why ${others} lost`),
  );
}

// Returns the number, or a sentence that says what is wrong. A comma may be the decimal mark.
function limitIn(typed, kind, label, figures) {
  const text = typed.trim().replace("−", "-"), title = `${label} is "${typed.trim()}"`;
  if (/^-?[1-9]\d{0,2},\d{3}$/.test(text)) {
    return `${title}, which could be ${text.replace(",", "")} or ${text.replace(",", ".")}. Write one of those.`;
  }
  if (!/^-?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?$/i.test(text)) return `${title}. Give a number, such as 1.5.`;
  const limit = Number(text.replace(",", "."));
  // A plugin's score may be negative.
  if (limit < 0 && (kind !== "score" || figures.score.suffix === "%")) return `${title}. Give a number of 0 or more.`;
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
  const picker = JSON.parse(place.dataset.field);
  if (!picker.groups.length) return;
  const same = (values) => [...new Set(values)].map((value) => [value, value]);
  const titles = picker.groups.map(({ task, title }, index) => [index, title ? `${task}, ${title}` : task]);
  const reset = element("button", { type: "button" }, "Reset");
  const form = element("form", { className: "controls", ariaLabel: "Limits", autocomplete: "off" },
    choice("Task and data", "contest", titles),
    choice("Best by", "by", [["", "automatic"], ...same(picker.goals)]),
    choice("Device", "device", [["", "any"], ...same(picker.cells.map((cell) => cell.device))]),
    choice("Size", "size", [["", "each"], ...same(picker.groups.flatMap(sizesOf))]),
    ...Object.entries(picker.limits).map(([name, title]) =>
      element("label", {}, title, element("input", { name, inputMode: "decimal" }))),
    reset);
  const controls = form.elements, keep = keepAcrossReloads(form);
  const update = () => {
    const group = picker.groups[controls.contest.value], sizes = sizesOf(group);
    for (const option of controls.size.options) option.hidden = Boolean(option.value) && !sizes.includes(option.value);
    if (sizes.length < 2 || controls.size.selectedOptions[0].hidden) controls.size.value = "";
    controls.size.parentElement.hidden = sizes.length < 2;
    keep();
    const given = Object.keys(picker.limits).filter((kind) => controls[kind].value.trim())
      .map((kind) => [kind, limitIn(controls[kind].value, kind, picker.limits[kind], group.figures)]);
    const limits = Object.fromEntries(given), problems = given.filter(([, limit]) => typeof limit === "string");
    for (const kind in picker.limits) controls[kind].ariaInvalid = String(typeof limits[kind] === "string");
    if (problems.length) {
      place.querySelector("article").replaceChildren(
        element("h3", {}, "Correct the limit"), ...problems.map(([, problem]) => note(problem, "loss")));
      return place.querySelector(".others").replaceChildren();
    }
    const device = controls.device.value, size = controls.size.value, candidates = candidatesOf(picker, group, device, size);
    const isPipeline = isAboutPipelines(candidates, group.figures, [...Object.keys(limits), controls.by.value]);
    const by = controls.by.value || usualGoal(candidates, group.figures, limits, isPipeline);
    showAnswer(place, picker, { group, candidates, limits, by, device, size, isPipeline });
  };
  form.oninput = update;
  form.onsubmit = (event) => event.preventDefault();
  reset.onclick = () => { form.reset(); update(); };
  place.querySelector("article").after(form);
  update();
}

document.querySelectorAll("#pick").forEach(addPickControls);
