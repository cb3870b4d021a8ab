# Run Seurat's CCA integration of two batches: Rscript seurat.R DIRECTORY
# DIRECTORY holds log-normalized genes x cells matrices, first.mtx and second.mtx.
suppressPackageStartupMessages(library(Seurat))
options(future.globals.maxSize = Inf)
directory <- commandArgs(trailingOnly = TRUE)[1]

batches <- lapply(c("first", "second"), function(name) {
  values <- as(Matrix::readMM(file.path(directory, paste0(name, ".mtx"))), "CsparseMatrix")
  dimnames(values) <- list(paste0("g", seq_len(nrow(values))), paste0(name, seq_len(ncol(values))))
  CreateSeuratObject(CreateAssayObject(data = values))
})
genes <- rownames(batches[[1]])

start_time <- Sys.time()
anchors <- FindIntegrationAnchors(batches, anchor.features = genes, verbose = FALSE)
integrated <- IntegrateData(anchors, verbose = FALSE)
seconds <- as.numeric(Sys.time() - start_time, units = "secs")

anchor_pairs <- anchors@anchors[anchors@anchors$dataset1 == 1, c("cell1", "cell2")]
write.csv(anchor_pairs, file.path(directory, "anchors.csv"), row.names = FALSE)
corrected <- GetAssayData(integrated, assay = "integrated", layer = "data")
second_corrected <- as.matrix(corrected[genes, colnames(batches[[2]])])
writeBin(as.vector(second_corrected), file.path(directory, "second.bin"))
writeLines(format(seconds), file.path(directory, "seconds.txt"))
