"""The experiments of the RVFR paper (section 6 and appendix A.1), with our RVFR beside them."""
