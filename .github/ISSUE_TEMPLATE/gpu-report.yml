name: GPU report
description: Tell us what a patch did on your GPU, with real MiniMax H3. A bad result is as useful as a good one.
title: "GPU report: "
body:
  - type: markdown
    attributes:
      value: |
        1. Open the template **h3-cache-compare**, or put **H3 Cache Compare** in place of your guider and sampler node.
        2. Wire the model to `stock_model`, and the same model through the patch to `patched_model`: H3 Cache,
           H3 Strict Attention, H3 Low VRAM, H3 Fit, or several.
        3. Run, and press **Copy** on H3 Cache Compare. The report holds no file path and no prompt.
           If the run failed, you get the kind of error and your versions instead.
  - type: textarea
    id: report
    attributes:
      label: What Copy gave
    validations:
      required: true
  - type: dropdown
    id: judgement
    attributes:
      label: How does the patched clip look and sound beside the stock one?
      options:
        - I cannot tell them apart
        - Different, but as good
        - The picture is worse
        - The sound is worse
        - Both are worse
        - I did not compare them
    validations:
      required: true
  - type: input
    id: checkpoint
    attributes:
      label: Checkpoint and LoRAs
      placeholder: pruned int8, with the 8-step LoRA
  - type: textarea
    id: remarks
    attributes:
      label: Anything else
      description: Such as the patch's own summary, which has a Copy too.
