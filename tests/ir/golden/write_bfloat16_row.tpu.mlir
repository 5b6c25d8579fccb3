func.func @main(%in0: tensor<512x128xbf16> {tf.aliasing_output = 0 : i32}, %in1: tensor<128xbf16>) -> (tensor<512x128xbf16>) {
  %v0 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %v1 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %v2 = "stablehlo.reshape"(%in1) : (tensor<128xbf16>) -> (tensor<1x128xbf16>)
  %v3 = "stablehlo.dynamic_update_slice"(%in0, %v2, %v0, %v1) : (tensor<512x128xbf16>, tensor<1x128xbf16>, tensor<i32>, tensor<i32>) -> (tensor<512x128xbf16>)
  return %v3 : tensor<512x128xbf16>
}
