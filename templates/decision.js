// Ranks the report's cells within limits. The rules are those of bench/analysis/picking/decision.py.

const shortfall = (figure, value, target) => figure.is_higher_better ? target - value : value - target;

function candidatesOf(picker, group, device, size) {
  const estimate = ([value, text, margin, pairing, pairedMargin]) => ({ value, text, margin, pairing, pairedMargin });
  const sizes = new Map(group.sizes);
  return group.candidates.map(([index, score, source]) => {
    const cell = picker.cells[index];
    const estimates = Object.entries({ ...(score && { score }), ...cell.estimates }).map(([kind, own]) => [kind, estimate(own)]);
    return { ...cell, source, size: sizes.get(index), estimates: Object.fromEntries(estimates) };
  }).filter((candidate) => (!device || candidate.device === device) && (!size || (candidate.size ?? size) === size));
}

function lossesOf(candidate, limits) {
  if (!("drop" in limits)) return "score" in limits ? [] : candidate.losses ?? [];
  if (!candidate.drop) return candidate.loss ?? [];
  return candidate.drop > limits.drop ? [`${candidate.loss[0]}, which is over the limit of ${limits.drop}%`] : [];
}

// Spells an estimate with enough digits to show that it is past the limit.
function past(estimate, limit, figure) {
  if (shortfall(figure, parseFloat(estimate.text.replaceAll(",", "")), limit) > 0) return estimate.text;
  const closer = [4, 5, 6, 7, 8, 9, 10, 11, 12].map((digits) => Number(estimate.value.toPrecision(digits)));
  return `${closer.find((value) => shortfall(figure, value, limit) > 0) ?? estimate.value}${figure.suffix}`;
}

function missOf(candidate, figures, limits, by, isPipeline) {
  const reasons = [...lossesOf(candidate, limits)], miss = { candidate, lacking: 0, excess: reasons.length && 1, reasons };
  if ((by === "score" || "score" in limits) && !isPipeline && candidate.fasterThanScored) {
    miss.lacking += 1;
    reasons.push(candidate.fasterThanScored);
  }
  for (const [kind, figure] of Object.entries(figures)) {
    const estimate = candidate.estimates[kind], limit = limits[kind];
    if (!estimate && (kind in limits || kind === by)) {
      miss.lacking += 1;
      reasons.push(figure.why_missing);
    } else if (estimate && kind in limits && shortfall(figure, estimate.value, limit) > 0) {
      miss.excess += shortfall(figure, estimate.value, limit) / (Math.min(Math.abs(limit), Math.abs(estimate.value)) || 1);
      const side = figure.is_higher_better ? "under" : "over";
      reasons.push(`its ${figure.noun} of ${past(estimate, limit, figure)} is ${side} the limit of ${limit}${figure.suffix}`);
    }
  }
  return miss;
}

function canBeToldApart(a, b, kind) {
  let margin = kind === "score" ? Math.hypot(a.margin, b.margin) : a.margin + b.margin;
  if (a.pairing && a.pairing === b.pairing) margin = Math.min(margin, Math.hypot(a.pairedMargin, b.pairedMargin));
  return Math.abs(a.value - b.value) > margin;
}

function isAboutPipelines(candidates, figures, named) {
  if (named.some((kind) => figures[kind]?.is_of_pipeline)) return true;
  const arePipelines = candidates.length > 0 && candidates.every((candidate) => candidate.estimates.pipeline);
  return arePipelines && !named.includes("latency") && !named.includes("throughput");
}

const whyApart = (candidate, isPipeline) => isPipeline ? candidate.notAPipeline : candidate.notAnEngine;

function usualGoal(candidates, figures, limits, isPipeline) {
  const rivals = candidates.filter((candidate) => !whyApart(candidate, isPipeline));
  const scored = rivals.filter((candidate) => candidate.estimates.score);
  const isShared = (kind) => rivals.length && rivals.every((candidate) => candidate.estimates[kind]);
  const usual = ["tokens", "realtime"].find(isShared) ?? "latency", speed = isPipeline ? "pipeline" : usual;
  if ("score" in limits || scored.length < 2 || usual === "tokens") return speed;
  return scored.some((candidate) => !missOf(candidate, figures, limits, "score", isPipeline).reasons.length) ? "score" : speed;
}

function ranked(candidates, figures, limits, by, isPipeline) {
  const speed = isPipeline ? "pipeline" : "latency", lacking = Object.keys(figures).length;
  const misses = candidates.map((candidate) => whyApart(candidate, isPipeline)
    ? { candidate, lacking, excess: 0, reasons: [whyApart(candidate, isPipeline)] } : missOf(candidate, figures, limits, by, isPipeline));
  const missed = misses.filter((miss) => miss.reasons.length)
    .sort((a, b) => a.lacking - b.lacking || a.excess - b.excess)
    .map((miss) => [miss.candidate, miss.reasons.join(", and ")]);
  const [best, ...others] = misses.filter((miss) => !miss.reasons.length).map((miss) => miss.candidate)
    .sort(({ estimates: a }, { estimates: b }) =>
      shortfall(figures[by], a[by].value, b[by].value) || a[speed].value - b[speed].value);
  const isBeaten = (other) => canBeToldApart(other.estimates[by], best.estimates[by], by);
  const beaten = others.filter(isBeaten)
    .map((other) => [other, `its ${figures[by].noun} is ${other.estimates[by].text}, against ${best.estimates[by].text}`]);
  return { best, ties: others.filter((other) => !isBeaten(other)), losers: [...beaten, ...missed] };
}

const sizesOf = (group) => [...new Set(group.sizes.map(([, size]) => size))];

function decide(group, candidates, limits, by, isPipeline) {
  const sizes = sizesOf(group).filter((size) => candidates.some((candidate) => candidate.size === size));
  const isWeighed = group.weighsSizes && (by === "score" || "score" in limits);
  if (sizes.length < 2 || isWeighed || group.goalsOfEverySize?.includes(by)) {
    return { ...ranked(candidates, group.figures, limits, by, isPipeline), otherSizes: [] };
  }
  const each = sizes.map((size) =>
    ({ size, ...ranked(candidates.filter((candidate) => (candidate.size ?? size) === size), group.figures, limits, by, isPipeline) }));
  const first = each.find((decision) => decision.best) ?? each[0];
  return { ...first, otherSizes: each.filter((decision) => decision !== first) };
}
