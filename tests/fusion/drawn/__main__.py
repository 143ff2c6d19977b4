from absl import app

from .command import main

app.run(main)
