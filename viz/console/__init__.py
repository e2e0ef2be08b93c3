"""The browser console's data and page. Python works out every figure here, and the modules in page/ draw them."""
