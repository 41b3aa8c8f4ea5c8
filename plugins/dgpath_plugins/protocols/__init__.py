"""Ways to split a cohort into folds."""

PLUGINS = {
    "each-site": "each_site:EachSite",
    "site-folds": "site_folds:SiteFolds",
    "test-sites": "external_sites:ExternalSites",
    "split-column": "split_column:SplitColumn",
}
