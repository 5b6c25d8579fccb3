func.func @main(%in0: tensor<128xbf16>, %in1: tensor<512x128xbf16>) -> (tensor<512x128xui16>) {
  %v0 = "stablehlo.bitcast_convert"(%in0) : (tensor<128xbf16>) -> (tensor<128xui16>)
  %v1 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %v2 = "stablehlo.bitcast_convert"(%in1) : (tensor<512x128xbf16>) -> (tensor<512x128xui16>)
  %v3 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %v4 = "stablehlo.reshape"(%v0) : (tensor<128xui16>) -> (tensor<1x128xui16>)
  %v5 = "stablehlo.dynamic_update_slice"(%v2, %v4, %v1, %v3) : (tensor<512x128xui16>, tensor<1x128xui16>, tensor<i32>, tensor<i32>) -> (tensor<512x128xui16>)
  return %v5 : tensor<512x128xui16>
}
