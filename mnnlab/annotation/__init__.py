"""Cell-type annotation from marker genes: reading marker tables, scoring and naming clusters."""
