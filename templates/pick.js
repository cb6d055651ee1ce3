// The controls of the report's answer. The rules are those of bench/analysis/picking/decision.py.

const LIMITS = {
  latency: "Max latency, ms", throughput: "Min items/s", score: "Min score",
  energy: "Max mJ/item", memory: "Max memory, MB",
};

const shortfall = (scale, value, target) => scale.is_higher_better ? target - value : value - target;

function entrantsOf(field, contest, device) {
  const figure = ([value, text, reach, pairing, pairedReach]) => ({ value, text, reach, pairing, pairedReach });
  return contest.entrants.map(([index, score]) => {
    const [name, device, row, costs] = field.cells[index];
    const figures = Object.entries({ ...(score && { score }), ...costs }).map(([kind, own]) => [kind, figure(own)]);
    return { name, device, row, figures: Object.fromEntries(figures) };
  }).filter((entrant) => !device || entrant.device === device);
}

function missOf(entrant, scales, limits, by) {
  const miss = { entrant, lacking: 0, excess: 0, reasons: [] };
  for (const [kind, scale] of Object.entries(scales)) {
    const figure = entrant.figures[kind], limit = limits[kind];
    if (!figure && (kind in limits || kind === by)) {
      miss.lacking += 1;
      miss.reasons.push(scale.missing);
    } else if (figure && kind in limits && shortfall(scale, figure.value, limit) > 0) {
      miss.excess += shortfall(scale, figure.value, limit) / (Math.min(Math.abs(limit), Math.abs(figure.value)) || 1);
      const side = scale.is_higher_better ? "under" : "over";
      miss.reasons.push(`its ${scale.noun} of ${figure.text} is ${side} the limit of ${limit}${scale.unit}`);
    }
  }
  return miss;
}

function canBeToldApart(a, b, kind) {
  let margin = kind === "score" ? Math.hypot(a.reach, b.reach) : a.reach + b.reach;
  if (a.pairing && a.pairing === b.pairing) margin = Math.min(margin, Math.hypot(a.pairedReach, b.pairedReach));
  return Math.abs(a.value - b.value) > margin;
}

function usualGoal(entrants, scales, limits) {
  const scored = entrants.filter((entrant) => entrant.figures.score);
  if ("score" in limits || scored.length < 2) return "latency";
  return scored.some((entrant) => !missOf(entrant, scales, limits, "score").reasons.length) ? "score" : "latency";
}

function decide(entrants, scales, limits, by) {
  const misses = entrants.map((entrant) => missOf(entrant, scales, limits, by));
  const missed = misses.filter((miss) => miss.reasons.length)
    .sort((a, b) => a.lacking - b.lacking || a.excess - b.excess)
    .map((miss) => [miss.entrant, miss.reasons.join(", and ")]);
  const [best, ...others] = misses.filter((miss) => !miss.reasons.length).map((miss) => miss.entrant)
    .sort(({ figures: a }, { figures: b }) =>
      shortfall(scales[by], a[by].value, b[by].value) || a.latency.value - b.latency.value);
  const isBeaten = (other) => canBeToldApart(other.figures[by], best.figures[by], by);
  const beaten = others.filter(isBeaten)
    .map((other) => [other, `its ${scales[by].noun} is ${other.figures[by].text}, against ${best.figures[by].text}`]);
  return { best, ties: others.filter((other) => !isBeaten(other)), losers: [...beaten, ...missed] };
}

function showAnswer(place, contest, by, { best, ties, losers }) {
  const { scales } = contest, note = (text) => element("p", { className: "note" }, text);
  const link = (entrant, text = entrant.name) => element("a", { href: `#r${entrant.row}` }, text);
  const figures = (entrant) => Object.entries(entrant.figures);
  const question = `${contest.task}, by ${scales[by].noun}`;
  const parts = best ? [
    note(`Best for ${question}`),
    element("h3", {}, best.name),
    element("dl", { className: "figures" }, ...figures(best).map(([kind, figure]) => element("div", {},
      element("dt", {}, scales[kind].noun), element("dd", {}, element("b", {}, link(best, figure.text)))))),
  ] : [
    note(`For ${question}`),
    element("h3", {}, "Nothing fits"),
    ...losers.slice(0, 1).map(([miss, reason]) => element("p", {}, "The nearest miss is ", link(miss), `: ${reason}.`)),
  ];
  if (contest.title) parts.push(note(`The score is the ${contest.title}. ${contest.caveat}`));
  place.querySelector("article").replaceChildren(...parts);
  const list = (className, pairs, summary) => pairs.length ? [element("details",
    { className, open: Boolean(place.querySelector(`.${className}[open]`)) },
    element("summary", {}, summary(`${pairs.length} other${pairs.length > 1 ? "s" : ""}`)),
    element("ul", {}, ...pairs.map(([entrant, text]) => element("li", {}, link(entrant), `: ${text}`))))] : [];
  const described = (tie) => figures(tie).map(([kind, figure]) => `${scales[kind].noun} ${figure.text}`).join(", ");
  place.querySelector(".others").replaceChildren(
    ...list("ties", ties.map((tie) => [tie, described(tie)]), (others) => `The measurements cannot tell ${others} from it`),
    ...list("losers", losers, (others) => `Why ${others} lost`),
  );
}

function addPickControls(place) {
  const field = JSON.parse(place.dataset.field);
  if (!field.contests.length) return;
  const same = (values) => values.map((value) => [value, value]);
  const titles = field.contests.map(({ task, title }, index) => [index, title ? `${task}, ${title}` : task]);
  const form = element("form", { className: "controls", ariaLabel: "Limits" },
    choice("Task and data", "contest", titles),
    choice("Best by", "by", [["", "automatic"], ...same(["score", "latency", "throughput", "energy"])]),
    choice("Device", "device", [["", "any"], ...same([...new Set(field.cells.map((cell) => cell[1]))])]),
    ...Object.entries(LIMITS).map(([name, title]) =>
      element("label", {}, title, element("input", { name, type: "number", step: "any" }))));
  const update = () => {
    const { contest: chosen, by, device } = form.elements, contest = field.contests[chosen.value];
    const given = Object.keys(LIMITS).map((kind) => [kind, form.elements[kind].valueAsNumber]);
    const limits = Object.fromEntries(given.filter(([, limit]) => Number.isFinite(limit)));
    const entrants = entrantsOf(field, contest, device.value);
    const goal = by.value || usualGoal(entrants, contest.scales, limits);
    showAnswer(place, contest, goal, decide(entrants, contest.scales, limits, goal));
  };
  form.oninput = update;
  form.onsubmit = (event) => event.preventDefault();
  place.querySelector("article").after(form);
  update();
}

document.querySelectorAll("#pick").forEach(addPickControls);
