from gpuemu_start import main

main()
