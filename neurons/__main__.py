from neurons.cli import main

main()
