// Decode the values that packing.py wrote.

async function decompressBytes(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function unpackStrings(base64) {
  return JSON.parse(new TextDecoder().decode(await decompressBytes(base64)));
}

/** Decode an array, or only its elements from `start` to `stop` in steps of `step`. */
async function unpackNumbers({ planes, offset, decimals = 0, missingCode = NaN }, start = 0, stop = Infinity, step = 1) {
  const bytePlanes = await Promise.all(planes.map(decompressBytes));
  const values = new Float64Array(Math.ceil((Math.min(stop, bytePlanes[0].length) - start) / step));
  const divisor = 10 ** decimals;
  for (let index = 0; index < values.length; index++) {
    let code = 0;
    for (let plane = bytePlanes.length - 1; plane >= 0; plane--) code = 256 * code + bytePlanes[plane][start + index * step];
    code += offset;
    values[index] = code === missingCode ? NaN : code / divisor;
  }
  return values;
}

/** Decode the same `slice` of each array of a block, by name. */
async function unpackBlock(block, ...slice) {
  const entries = Object.entries(block).map(async ([name, packed]) => [name, await unpackNumbers(packed, ...slice)]);
  return Object.fromEntries(await Promise.all(entries));
}

/** Return the block that has `geneIndex`, and the gene's row in it. */
function findGeneBlock({ blocks, genesPerBlock }, geneIndex) {
  return [blocks[Math.floor(geneIndex / genesPerBlock)], geneIndex % genesPerBlock];
}

/** Read one gene's row of each matrix of genes × `columnCount`. */
function readGeneRows(matrices, geneIndex, columnCount) {
  const [block, rowIndex] = findGeneBlock(matrices, geneIndex);
  return unpackBlock(block, rowIndex * columnCount, (rowIndex + 1) * columnCount);
}

/** Read one column of each matrix of genes × `columnCount`. */
async function readColumns({ blocks }, columnIndex, columnCount) {
  const parts = await Promise.all(blocks.map((block) => unpackBlock(block, columnIndex, Infinity, columnCount)));
  const entries = Object.keys(parts[0]).map((name) => [name, parts.flatMap((part) => Array.from(part[name]))]);
  return Object.fromEntries(entries);
}

/** Read a gene's value in each cell that has expression. It is NaN where it was not measured. */
async function readExpression({ expression, geneLists }, geneIndex) {
  const [block, rowIndex] = findGeneBlock(expression, geneIndex);
  const arrays = await unpackBlock(block);
  let values = new Float64Array(expression.cellCount);
  let cellIndex = -rowIndex * expression.cellCount;
  for (let index = 0; index < arrays.gaps.length; index++) {
    cellIndex += arrays.gaps[index];
    if (cellIndex >= values.length) break;
    if (cellIndex >= 0) values[cellIndex] = arrays.values[index];
  }
  if (expression.totals) {
    const totals = await unpackNumbers(expression.totals);
    values = values.map((count, index) => count && Math.log1p((count * expression.targetTotal) / totals[index]));
  }
  if (geneLists) {
    const { isMeasured } = await readGeneRows(geneLists, geneIndex, geneLists.count);
    const listCodes = await unpackNumbers(geneLists.codes);
    values = values.map((value, index) => (isMeasured[listCodes[index]] ? value : NaN));
  }
  return values;
}
