"""Topic modelling by latent Dirichlet allocation (TITAN)."""
