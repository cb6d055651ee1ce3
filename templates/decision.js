// Ranks the report's cells within limits. The rules are those of bench/analysis/picking/decision.py.

const shortfall = (scale, value, target) => scale.is_higher_better ? target - value : value - target;

function entrantsOf(field, contest, device, size) {
  const figure = ([value, text, reach, pairing, pairedReach]) => ({ value, text, reach, pairing, pairedReach });
  const sizes = new Map(contest.sizes);
  return contest.entrants.map(([index, score, source]) => {
    const cell = field.cells[index];
    const figures = Object.entries({ ...(score && { score }), ...cell.costs }).map(([kind, own]) => [kind, figure(own)]);
    return { ...cell, source, size: sizes.get(index), figures: Object.fromEntries(figures) };
  }).filter((entrant) => (!device || entrant.device === device) && (!size || (entrant.size ?? size) === size));
}

function lossesOf(entrant, limits) {
  if (!("drop" in limits)) return "score" in limits ? [] : entrant.losses ?? [];
  if (!entrant.drop) return entrant.loss ?? [];
  return entrant.drop > limits.drop ? [`${entrant.loss[0]}, which is over the limit of ${limits.drop}%`] : [];
}

// Spells a figure with enough digits to show that it is past the limit.
function past(figure, limit, scale) {
  if (shortfall(scale, parseFloat(figure.text.replaceAll(",", "")), limit) > 0) return figure.text;
  const closer = [4, 5, 6, 7, 8, 9, 10, 11, 12].map((digits) => Number(figure.value.toPrecision(digits)));
  return `${closer.find((value) => shortfall(scale, value, limit) > 0) ?? figure.value}${scale.unit}`;
}

function missOf(entrant, scales, limits, by) {
  const reasons = [...lossesOf(entrant, limits)], miss = { entrant, lacking: 0, excess: reasons.length && 1, reasons };
  for (const [kind, scale] of Object.entries(scales)) {
    const figure = entrant.figures[kind], limit = limits[kind];
    if (!figure && (kind in limits || kind === by)) {
      miss.lacking += 1;
      reasons.push(scale.missing);
    } else if (figure && kind in limits && shortfall(scale, figure.value, limit) > 0) {
      miss.excess += shortfall(scale, figure.value, limit) / (Math.min(Math.abs(limit), Math.abs(figure.value)) || 1);
      const side = scale.is_higher_better ? "under" : "over";
      reasons.push(`its ${scale.noun} of ${past(figure, limit, scale)} is ${side} the limit of ${limit}${scale.unit}`);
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

function ranked(entrants, scales, limits, by) {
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

const sizesOf = (contest) => [...new Set(contest.sizes.map(([, size]) => size))];

function decide(contest, entrants, limits, by) {
  const sizes = sizesOf(contest).filter((size) => entrants.some((entrant) => entrant.size === size));
  if (sizes.length < 2 || (contest.weighsSizes && (by === "score" || "score" in limits))) {
    return { ...ranked(entrants, contest.scales, limits, by), otherSizes: [] };
  }
  const each = sizes.map((size) =>
    ({ size, ...ranked(entrants.filter((entrant) => (entrant.size ?? size) === size), contest.scales, limits, by) }));
  const first = each.find((decision) => decision.best) ?? each[0];
  return { ...first, otherSizes: each.filter((decision) => decision !== first) };
}
