// Draw each panel that charts.py has described, with plotly.js.
{
  const NARROW_PIXELS = 560;
  const MOST_BARS_WITH_EDGES = 120;
  const LETTER_PIXELS = 7.5;
  const AXIS_PIXELS = 70; // what an axis takes beside the names of its ticks
  // The letters at which each kind of label wraps, and the pixels for a named row.
  const WIDE = { hover: 60, legend: 44, tick: 44, text: 60, row: 0, legendColumns: 3 };
  const NARROW = { hover: 40, legend: 40, tick: 18, text: 12, row: 38, legendColumns: 1.5 };

  const hiddenNames = new Map(); // for each panel

  // plotly.js reads tags in its labels, so users' text is escaped. Long labels are wrapped.
  function label(text, width) {
    const lines = text.split("\n").flatMap((line) => line.match(new RegExp(`\\S.{0,${width}}(?=\\s|$)|\\S+`, "g")) ?? []);
    const escape = (line) => line.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
    return lines.map(escape).join("<br>");
  }

  function trace(series, sizes) {
    const colour = series.colour;
    const own = {
      x: series.x,
      y: series.y,
      name: label(series.name, sizes.legend),
      meta: { name: series.name, follows: series.follows },
      showlegend: Boolean(series.isInLegend),
      opacity: series.opacity ?? 1,
      hovertext: series.hover?.map((text) => label(text, sizes.hover)),
      hoverinfo: series.hover ? "text" : "skip",
    };
    if (series.kind === "bars") {
      const { base, width, orientation } = series;
      const marker = { color: colour, line: { color: "white", width: series.hasEdges && series.x.length < MOST_BARS_WITH_EDGES ? 0.5 : 0 } };
      return { ...own, type: "bar", base: base ?? undefined, width, orientation, marker };
    }
    if (series.kind === "area") {
      return { ...own, mode: "lines", fill: "toself", fillcolor: colour, line: { width: 0 } };
    }
    const marker = { color: colour, symbol: series.marker, size: series.size, line: { color: colour, width: 1 } };
    const mode = series.dash ? (series.marker ? "lines+markers" : "lines") : "markers";
    const line = { color: colour, dash: series.dash, width: series.width, shape: series.isStep ? "hv" : "linear" };
    return { ...own, mode, marker, line };
  }

  // A click in the legend hides every trace of that name, and the bands and ceilings that follow it.
  function withHidden(traces, hidden) {
    const isHidden = ({ meta }) => hidden.has(meta.name) || hidden.has(meta.follows);
    return traces.map((own) => ({ ...own, visible: isHidden(own) ? "legendonly" : true }));
  }

  function axis(own, pixels, sizes) {
    return {
      title: { text: label(own.label, Math.max(Math.round(pixels / LETTER_PIXELS), NARROW.tick)), standoff: 8 },
      type: own.isLog ? "log" : "linear",
      range: own.isLog ? own.range.map(Math.log10) : own.range,
      tickvals: own.ticks,
      ticktext: own.names.map((name) => label(name, sizes.tick)),
      showgrid: own.hasGrid,
      gridcolor: "#e3e6ea",
      zeroline: false,
      automargin: true,
    };
  }

  function draw(panel) {
    const chart = JSON.parse(panel.querySelector("script").textContent);
    const isNarrow = panel.clientWidth < NARROW_PIXELS;
    const sizes = isNarrow ? NARROW : WIDE;
    const traces = withHidden(chart.series.map((series) => trace(series, sizes)), hiddenNames.get(panel));
    const place = (own, value) => (own.isLog ? Math.log10(value) : value);
    const annotations = chart.texts
      .filter((text) => !(isNarrow && text.isOptional))
      .map((text) => ({
        ...text.style,
        text: label(text.text, text.style.textangle ? WIDE.text : sizes.text),
        align: text.style.xanchor,
        x: place(chart.x, text.x),
        y: place(chart.y, text.y),
        showarrow: false,
        font: { size: 11 },
      }));
    const legendRows = traces.filter((own) => own.showlegend).length / sizes.legendColumns;
    const height = Math.max(sizes.row * chart.y.ticks.length + AXIS_PIXELS, chart.height);
    const longestName = Math.min(Math.max(0, ...chart.y.names.map((name) => name.length)), sizes.tick);
    const layout = {
      width: panel.clientWidth,
      height: height + 20 * Math.ceil(legendRows),
      margin: { l: 10, r: 10, t: 10, b: 10 },
      font: { family: "system-ui, sans-serif", size: 12, color: "#1d2329" },
      xaxis: axis(chart.x, panel.clientWidth - LETTER_PIXELS * longestName - AXIS_PIXELS, sizes),
      yaxis: axis(chart.y, height - AXIS_PIXELS, sizes),
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal", itemdoubleclick: false },
      showlegend: legendRows > 0,
      barmode: "overlay",
      hovermode: "closest",
      dragmode: false,
      annotations,
    };
    return Plotly.react(panel.querySelector(".chart"), traces, layout, { displayModeBar: false });
  }

  async function start(packed) {
    const bytes = Uint8Array.from(atob(packed.textContent), (letter) => letter.charCodeAt(0));
    const script = document.createElement("script");
    script.textContent = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
    document.head.append(script);
    const panels = [...document.querySelectorAll(".panel")];
    const drawAll = () => Promise.all(panels.map(draw));
    let width = innerWidth;
    panels.forEach((panel) => hiddenNames.set(panel, new Set()));
    await drawAll();
    for (const panel of panels) {
      panel.querySelector(".chart").on("plotly_legendclick", ({ data, curveNumber }) => {
        const [hidden, name] = [hiddenNames.get(panel), data[curveNumber].meta.name];
        if (!hidden.delete(name)) hidden.add(name);
        draw(panel);
        return false;
      });
    }
    addEventListener("resize", () => width !== (width = innerWidth) && drawAll());
    matchMedia("print").addEventListener("change", drawAll);
  }

  const packed = document.getElementById("chart-library");
  (packed ? start(packed) : Promise.resolve()).then(() => (document.body.dataset.ready = "yes"));
}
