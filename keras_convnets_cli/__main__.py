from keras_convnets_cli.main import main

main()
