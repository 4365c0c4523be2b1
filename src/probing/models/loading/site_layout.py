"""The layers and sizes of a site, from a model's config. No weights are loaded."""

from probing.models.loading.loader import ModelLoader
from probing.models.projections import PROJECTION_SITES, SiteLayout, find_site_layout
from probing.models.wrapper import ModelWrapper


def load_site_layout(loader: ModelLoader, site: str) -> SiteLayout | None:
    """Return the layout of `site`, or None if the site is not the input of an output projection."""
    if site not in PROJECTION_SITES:
        return None
    return find_site_layout(loader.preloaded_model or ModelWrapper(loader.meta_model), site)


def estimate_feature_count(loader: ModelLoader, site: str) -> int:
    """Return the size of an activation at `site`. It is too low if the blocks concatenate several residual streams."""
    layout = load_site_layout(loader, site)
    return layout.feature_count if layout else loader.hidden_size
