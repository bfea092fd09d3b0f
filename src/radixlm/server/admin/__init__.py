"""The admin routes, which change the state of the whole server. `auth` decides who may call them."""
