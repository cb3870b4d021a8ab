"""Textbook marker lists for `naming.py`, written for this benchmark.

Each type has a pattern that matches its published labels, a plain list, and a sloppy list. Sloppy
lists share genes between types, and include broadly expressed genes and protein names.
"""

from typing import NamedTuple


class CellType(NamedTuple):
    label_pattern: str
    plain: str
    sloppy: str


BLOOD = {
    "T": CellType(
        r".*\bT\b.*|T_.*|CD[48]_.*", "CD3D CD3E", "CD3 CD3D CD3E CD2 IL7R CD4 CD8A PTPRC"
    ),
    "B": CellType(r"B(\b|_).*", "MS4A1 CD79A", "CD19 CD20 MS4A1 CD79A CD74 HLA-DRA"),
    "NK": CellType("NK.*", "GNLY NKG7 KLRF1", "CD56 NCAM1 NKG7 GNLY GZMB FCGR3A KLRD1"),
    "CD14 monocyte": CellType(
        ".*CD14.*|Mono_Classical", "CD14 LYZ S100A8", "CD14 LYZ CD68 ITGAM S100A9 CST3"
    ),
    "CD16 monocyte": CellType(
        ".*(FCGR3A|CD16).*|Mono_Nonclassical", "FCGR3A MS4A7", "CD16 FCGR3A MS4A7 CD68 LYZ CX3CR1"
    ),
    "Dendritic": CellType(
        "DC|Dendritic.*", "FCER1A CST3 CLEC10A", "CD1C FCER1A CST3 ITGAX HLA-DRA CD74"
    ),
    "Platelet": CellType("Platelet|Mk|MK|Megak.*", "PPBP PF4", "PPBP PF4 ITGA2B CD41 ACTB"),
}
PANCREAS = {
    "alpha": CellType("alpha", "GCG TTR", "GCG ARX IRX2 CHGA MAFB TTR"),
    "beta": CellType("beta", "INS IAPP", "INS IAPP PDX1 NKX6-1 MAFA CHGA"),
    "delta": CellType("delta", "SST RBP4", "SST HHEX PDX1 CHGA"),
    "gamma": CellType("gamma", "PPY MEIS2", "PPY ARX PAX6 CHGA"),
    "acinar": CellType("acinar", "PRSS1 CPA1 CTRB2", "PRSS1 CPA1 AMY2A PTF1A KRT18 REG1A"),
    "ductal": CellType("ductal", "KRT19 CFTR", "KRT19 CK19 SOX9 CFTR KRT18 EPCAM"),
    "stellate": CellType(".*stellate|PSC", "COL1A1 PDGFRB", "COL1A1 ACTA2 VIM PDGFRB RGS5 DES"),
    "endothelial": CellType("endothelial", "PECAM1 VWF", "CD31 PECAM1 VWF CD34 VIM CDH5"),
}
BRAIN = {
    "Excitatory": CellType(
        r"CA[13]|Denate|Entorihinal|Neuron\.Slc17a6",
        "Slc17a7 Neurod6 Camk2a",
        "NeuN Rbfox3 Snap25 Slc17a7 Slc17a6 Camk2a",
    ),
    "Inhibitory": CellType("Interneuron", "Gad1 Gad2", "Gad1 Gad2 Pvalb Sst Vip Snap25 Rbfox3"),
    "Astrocyte": CellType("Astrocyte", "Aqp4 Gja1 Slc1a3", "Gfap Aqp4 S100b Aldh1l1 Sox9 Slc1a3"),
    "Oligodendrocyte": CellType("Oligodendrocyte", "Mog Plp1", "Mbp Mog Plp1 Olig2 Sox10"),
    "OPC": CellType("Polydendrocyte", "Pdgfra Cspg4", "NG2 Pdgfra Cspg4 Olig2 Sox10"),
    "Microglia": CellType("Microglia.*", "Cx3cr1 C1qa", "Iba1 Aif1 Cx3cr1 Tmem119 Ptprc Cd68"),
    "Endothelial": CellType("Endothelial_Stalk", "Cldn5 Flt1", "CD31 Pecam1 Cldn5 Vwf Vim Flt1"),
    "Mural": CellType("Mural", "Rgs5 Acta2 Pdgfrb", "Pdgfrb Cspg4 Acta2 Des Rgs5 Vim"),
    "Ependymal": CellType("Ependymal", "Foxj1 Ccdc153", "Foxj1 S100b Vim Sox2 Ccdc153"),
}
# The Seurat tutorial's list, in which T cell subtypes share a marker.
FINE_BLOOD = {
    "CD4 T": CellType(".*CD4.*", "CD3D IL7R CCR7", "CD3D CD3E CD4 IL7R"),
    "CD8 T": CellType(".*CD8.*", "CD3D CD8A CD8B", "CD3D CD3E CD8A GZMB NKG7"),
    "B": BLOOD["B"],
    "NK": BLOOD["NK"]._replace(plain="GNLY NKG7"),
    "CD14 monocyte": BLOOD["CD14 monocyte"]._replace(plain="CD14 LYZ S100A8 S100A9"),
    "CD16 monocyte": BLOOD["CD16 monocyte"],
    "Dendritic": BLOOD["Dendritic"]._replace(plain="FCER1A CST3"),
}
# A table from a textbook also lists types that the tissue at hand lacks. These match no label.
EXTRA_BLOOD = {
    "Neutrophil": "FCGR3B CSF3R S100A8",
    "Macrophage": "CD68 CD163 C1QA MRC1",
    "Mast": "KIT TPSAB1 CPA3 FCER1A",
    "Fibroblast": "COL1A1 DCN VIM",
}
EXTRA_PANCREAS = {"hepatocyte": "ALB APOA1 TTR", "neuron": "RBFOX3 NEFL SNAP25 TUBB3"}
EXTRA_BRAIN = {"T": "Cd3e Cd3d Ptprc", "Dopaminergic": "Th Slc6a3 Nr4a2 Snap25"}
