func.func @main(%in0: tensor<4xf32> {tf.aliasing_output = 0 : i32}, %in1: tensor<4xf32>) -> (tensor<4xf32>) {
  %v0 = "stablehlo.multiply"(%in0, %in1) : (tensor<4xf32>, tensor<4xf32>) -> (tensor<4xf32>)
  return %v0 : tensor<4xf32>
}
