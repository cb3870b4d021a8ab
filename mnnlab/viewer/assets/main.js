async function startViewer() {
  const payload = JSON.parse(getElement("payload").textContent);
  getElement("payload").remove();
  getElement("status").hidden = true;
  document.querySelector("main").hidden = false;
  addEventListener("scroll", hideTooltip);
  const cellView = await CellView.create(payload);
  if (payload.genes) {
    const geneView = await GeneView.create(payload, cellView);
    if (payload.tests) {
      const volcano = new VolcanoView(geneView);
      const [topGeneIndex] = await volcano.render();
      geneView.volcano = volcano;
      if (topGeneIndex !== undefined) await geneView.showGene(geneView.geneIndex ?? topGeneIndex, false);
    }
  }
}

startViewer()
  .catch((error) => {
    Object.assign(getElement("status"), { hidden: false, textContent: `This browser could not show the viewer: ${error}` });
    throw error;
  })
  .finally(() => document.body.setAttribute("aria-busy", false));
