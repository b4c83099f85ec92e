// Looks up the grid that the notebook `explore` measured. Nothing is computed here.
widgets.mount("drift", ({ "explore.dials": grid }) => {
  const { format, distinct, slider, readout, curves } = widgets;
  const column = (name) => distinct(grid.map((row) => row[name]));
  const sizes = column("N");
  const stickiness = slider("stickiness", "chance of a repeat λ", column("stickiness"), column("stickiness")[0]);
  const drift = slider("drift", "drift", column("drift"), column("drift")[0]);
  const size = slider("N", "demonstrations N", sizes, sizes.at(-1));
  const SERIES = [
    { name: "stability", title: "stability, 5a", role: "bound" },
    { name: "finite alphabet", title: "finite alphabet, 5c", role: "secondary" },
    { name: "no disc", title: "5c without disc", role: "control", dash: "2 3" },
    { name: "best constant", title: "best constant", role: "baseline", dash: "6 3" },
    { name: "risk", title: "exact risk", role: "ink" },
  ];

  function draw(width) {
    const rows = grid.filter((row) => row.stickiness === stickiness.value && row.drift === drift.value);
    const at = rows.find((row) => row.N === size.value);
    const series = SERIES.map((one) => ({
      ...one,
      points: rows.map((row) => [row.N, row[one.name]]),
      value: at[one.name],
      note: `${one.name} fails` in at ? `fails on ${format(100 * at[`${one.name} fails`])}%` : "",
    }));
    series.at(-1).note = `± ${Number(at["risk margin"].toPrecision(1))}`;
    const best = Math.min(at.stability, at["finite alphabet"]);
    const worth = best >= 1 ? "is vacuous" : best < at["best constant"] ? "beats the best constant" : "does not beat the best constant";
    const axes = { xs: [sizes[0], sizes.at(-1)], ys: [0.04, 10], mark: size.value, description: "Risk and bounds against N" };
    return [
      `The observed loss is ${format(at.emp)} and the discrepancy ${format(at.disc)}. On average, the better valid bound ${worth}.`,
      curves(width, series, axes),
      readout(["Quantity", "Mean", "Over the prompts"], series),
    ];
  }
  return { controls: [stickiness, drift, size], draw };
});
