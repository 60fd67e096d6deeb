"""How kernels are computed: their variants, design spaces and builds."""
