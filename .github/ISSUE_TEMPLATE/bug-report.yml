name: Bug report, or how a card did
description: Something went wrong, or you have tried a card that gingham has not yet run on.
body:
  - type: textarea
    id: doctor
    attributes:
      label: The doctor's block
      description: >-
        Run `gingham doctor`, and paste the block with which it ends. It names your system, cards and
        drivers, and no path, user or host.
    validations:
      required: true
  - type: textarea
    id: story
    attributes:
      label: What you ran, and what happened
      description: >-
        Include the lines that begin with `gingham:`, which may name your files. If the device gave a
        wrong result, attach what `gingham bundle SCRIPT` writes. That it all worked is worth telling too.
