"""The chosen numbers of the memory plan. Everything else in it is a bound on the sizes of tensors."""

# The formulas count tensors, but allocators round them up and kernels keep workspace. On a CPU, with random weights,
# the formulas alone were at most 5% below the measured peak (bf16, whose matrix products have the most workspace).
ALLOWANCE = 1.05

# For a GPU's libraries, and for the gaps between its allocations. It is the host's own default reserve, rounded up,
# and has not been measured on a GPU.
SLACK = 512 * 2**20

# The fp32 latents that a run holds around a model call, for one condition: the noise, the start, the sampler's state
# and history, and the host's sums. Measured on a CPU with ComfyUI 0.33, at 8 steps of every sampler that it lists, and
# at 30 steps of those that keep most. Each sampler stands under the first count that it does not exceed.
SAMPLER_LATENTS = 13  # of the official workflows' samplers
SAMPLERS_BY_LATENTS = {
    SAMPLER_LATENTS: ("res_multistep", "res_multistep_ancestral", "euler", "euler_ancestral", "dpmpp_2m", "lcm"),
    15: ("res_multistep_cfg_pp", "euler_cfg_pp", "er_sde", "deis", "ipndm", "ipndm_v", "gradient_estimation"),
    17: ("heun", "lms", "dpm_2", "dpm_2_ancestral", "dpmpp_2s_ancestral", "seeds_2", "seeds_3"),
}
OTHER_SAMPLER_LATENTS = 24  # sa_solver_pece held most, at 23
# These draw their noise from a Brownian tree, whose cache made it 60 to 66. It lies in RAM, but for those of the
# same names that end in "_gpu".
BROWNIAN_SAMPLERS = ("dpmpp_sde", "dpmpp_2m_sde", "dpmpp_2m_sde_heun", "dpmpp_3m_sde")
BROWNIAN_LATENTS = 68
CONDITION_LATENTS = 2  # for each further condition: a second adds its weight, and a third its sum and count too
WINDOW_LATENTS = 3  # under context windows: the sum of the windows' answers, its weights, and a window's own
MASK_LATENTS = 5  # a denoise mask, its complement and the host's mixtures: 4.3 were measured

# The host's samplers that call the model more than once in a step, read from their source. A cache keeps each answer.
SAMPLERS_BY_CALLS = {
    2: (
        *("heun", "exp_heun_2_x0", "exp_heun_2_x0_sde", "dpm_2", "dpm_2_ancestral", "seeds_2", "sa_solver_pece"),
        *("dpmpp_2s_ancestral", "dpmpp_2s_ancestral_cfg_pp", "dpmpp_sde", "dpmpp_sde_gpu"),
    ),
    3: ("heunpp2", "seeds_3"),
}
# A cache keeps the answers of four steps in two forms, so each further call in a step weighs as four more steps.
TWICE_KEPT_STEPS = 4

# Hidden widths that a block replacement holds between blocks. The host's Fun ControlNet has two copies of the hidden
# state and their projection when it starts its own; a patch that only changes a block's output needs one.
CONTROL_WIDTHS, REPLACEMENT_WIDTHS = 3, 1

# Room left for a block replacement whose memory cannot be known. The known ones keep up to two hidden widths: a
# first-block cache has the block's input and a residual.
UNKNOWN_PATCH_WIDTHS = 2

# An RTX 4090 in int8, on PCIe 4.0 and a solid-state disk. A slower card has longer to wait for its weights, so cuts
# that do not pay here pay on none. The operations are from others' published times, and the rest from data sheets.
OPERATIONS_A_SECOND = 500e12
DEVICE_BYTES_A_SECOND, BUS_BYTES_A_SECOND, DISK_BYTES_A_SECOND = 900e9, 20e9, 2e9
CUTTING_SECONDS = 0.002  # for the launches of a block that is cut further: some hundreds, of about 10 µs each

# Merging a LoRA into a weight holds the weight, the LoRA's product and that product scaled.
MERGING_COPIES = 3

# What a plan assumes where it is made outside a run: the steps of the official workflows.
USUAL_STEPS = 20
