from fewpixels.cli import main

main()
